import base64
import json
import shlex
import zlib
from html import unescape

import numpy as np
import polars as pl
import pytest
from pytest import approx

import trajframe as tj
from tests.analysis.tables import counting, earning, store
from tests.plot.charts import marks
from tests.plot.test_files import Page
from trajframe.analysis.tables import readable
from trajframe.plot import browser
from trajframe.plot.style import Series

PICTURES = np.random.default_rng(0).integers(256, size=(5, 10, 12, 3), dtype=np.uint8)


def report(source, tmp_path, **options):
    """The page's text, and its episodes."""
    page = Page(tj.plot.report(source, tmp_path / "report.html", **options))
    [held] = [json.loads(given["data-episodes"]) for _, given in page.tags if "data-episodes" in given]
    return " ".join(page.texts), held


def held_of(source):
    """The page's episodes, without the time that its other sections take."""
    html = browser.browser_html(Series.of(source, "group", None, None), source, {})
    return json.loads(unescape(html.split("data-episodes='")[1].split("'")[0]))


def lines(episode):
    return {line["name"]: line["values"] for panel in episode["panels"] for line in panel}


def pictures(frames):
    changes = np.frombuffer(zlib.decompress(base64.b64decode(frames["data"])), np.uint8)
    return changes.reshape(-1, *frames["shape"]).cumsum(axis=0, dtype=np.uint8)


def test_the_page_holds_the_best_the_worst_and_a_sample_and_says_so(tmp_path):
    steps = counting([1] * 301, rewards=range(301), endings=["terminated"] * 300 + ["unfinished"])
    text, held = report(steps, tmp_path)
    kinds = pl.DataFrame([(each["why"], each["earned"]) for each in held], ["why", "earned"], orient="row")
    assert sorted(kinds.filter(why="best")["earned"]) == list(range(290, 300))
    assert sorted(kinds.filter(why="worst")["earned"]) == list(range(10))
    assert all(lines(each)["reward"] == [each["episode"]] for each in held)
    assert "holds 80 of the 301 stored episodes: the best and the worst by return, and a random sample" in text


def test_a_page_with_little_room_still_has_each_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(browser, "MOST_BYTES", 40_000)
    _, held = report(counting([200] * 30, rewards=range(30)), tmp_path)
    assert len(held) < 6 and {each["why"] for each in held} == {"best", "worst", "sample"}


def test_an_episode_has_its_own_numbers_and_a_command_that_replays_it(tmp_path, cli):
    name = "it's a run"
    tj.collect("CartPole-v1", n_episodes=3, out=tmp_path / "my runs", name=name)
    steps = tj.read(tmp_path / "my runs").with_columns(tj.gae(0.99, 0.95))
    for episode in report(tmp_path / "my runs", tmp_path)[1]:
        own, drawn = steps.filter(episode=episode["episode"]), lines(episode)
        assert drawn["pole angle"] == approx(own["state"].arr.get(2).to_list(), rel=1e-4)
        assert drawn["advantage at λ = 0.95"] == approx(own["advantage"].to_list(), rel=1e-4)
        assert drawn["action"] == own["action"].to_list()
        replayed = json.loads(cli(*shlex.split(episode["command"])[1:-2], "--json").stdout)
        assert (replayed["run"], replayed["steps"]) == (name, len(own))


def test_images_become_frames(tmp_path):
    _, [episode] = report(counting([5]).with_columns(state=PICTURES), tmp_path)
    assert (pictures(episode["frames"]) == PICTURES).all()
    assert list(lines(episode)) == ["action", "reward"]


@pytest.mark.slow
def test_the_page_compares_groups_and_lists_findings(tmp_path):
    for seed in range(24):
        steps = earning([seed, seed]).with_columns(logprob=np.nan if seed == 3 else -1.0)
        store(steps, tmp_path / "runs", f"s{seed}", group="low" if seed < 12 else "high")
    text, held = report(tmp_path / "runs", tmp_path)
    assert "17.5 [" in text and " ".join(readable(tj.compare(tmp_path / "runs"))[2]) in text
    assert "error not_finite s3" in text
    assert len(held) == 48
    assert "finds nothing wrong in 1 run" in report(tmp_path / "runs", tmp_path, run="s4")[0]


def test_the_drawn_rewards_of_a_long_episode_add_up_to_its_return():
    reward = np.random.default_rng(0).choice([0.0, 1, -2], p=[0.96, 0.03, 0.01], size=2503)
    steps = counting([2503]).with_columns(reward=reward)
    [episode] = held_of(steps)
    assert len(episode["steps"]) < 1000 and episode["steps"][-1] == 2502
    assert sum(lines(episode)["reward"]) == episode["earned"] == reward.sum()
    assert marks(tj.plot.episode(steps), "line")[-1][0]["y"].sum() == reward.sum()


def test_an_episode_ends_in_its_final_state():
    steps = tj.collect("Pendulum-v1", "random", n_episodes=2)
    for episode in held_of(steps):
        final = [number for panel in episode["panels"] for line in panel for number in line["final"]]
        assert final == approx(steps.filter(episode=episode["episode"])["final_state"][-1].to_list(), rel=1e-4)
        assert (episode["steps"][-1], episode["final"]) == (199, 200)


@pytest.mark.parametrize("in_dict", [False, True])
def test_thinned_frames_end_with_the_final_one(monkeypatch, in_dict):
    monkeypatch.setattr(browser, "MOST_FRAMES", 3)
    monkeypatch.setattr(browser, "FRAME_BYTES", 1200)
    final = pl.Series([None] * 3 + [PICTURES[4].ravel().tolist()], dtype=pl.List(pl.UInt8))
    steps = counting([4]).with_columns(state=PICTURES[:4], final_state=final)
    if in_dict:
        steps = steps.with_columns(state=pl.struct(view="state"), final_state=pl.struct(view="final_state"))
    frames = held_of(steps)[0]["frames"]
    assert len(frames["steps"]) < 4 and frames["steps"][-1] == 4
    assert (pictures(frames) == PICTURES[frames["steps"]]).all()


def test_the_browser_has_the_runs_names_and_further_columns(tmp_path):
    names = {"state_names": ["x", "speed"], "action_names": ["left", "coast", "right"]}
    tj.collect("MountainCar-v0", n_episodes=1, out=tmp_path / "runs", **names)
    [episode] = held_of(tmp_path / "runs")
    assert list(lines(episode))[:3] == ["x", "speed", "action"]
    assert episode["panels"][2][0]["choices"] == {"0": "left", "1": "coast", "2": "right"}
    [episode] = held_of(tj.unnest_state(counting([3]), ["up", "down"]))
    assert lines(episode) == {"up": [0, 1, 2], "down": [0, -1, -2], "action": [0, 1, 2], "reward": [1, 1, 1]}


@pytest.mark.filterwarnings("ignore:.*read in the generic layout")
@pytest.mark.parametrize("given", ["mine.parquet", "own.parquet", "log-*.csv", "*/log.csv"])
def test_the_replay_command_runs_when_the_source_lies_among_other_files(tmp_path, cli, given):
    folder = tmp_path / "files"
    tj.collect("CartPole-v1", "random", n_episodes=2, out=tmp_path / "runs", name="a")
    steps = tj.read(tmp_path / "runs")
    flat = tj.unnest_state(steps).drop("run", "final_state")
    for name in ("x", "y"):
        (folder / name).mkdir(parents=True)
        flat.write_csv(folder / name / "log.csv")
    for name, rows in {"log-0": flat.filter(episode=0), "log-1": flat.filter(episode=1), "other": flat}.items():
        rows.write_csv(folder / f"{name}.csv")
    for name in ("mine", "theirs"):
        steps.write_parquet(folder / f"{name}.parquet")
    (tmp_path / "runs/a/part-000000.parquet").rename(folder / "own.parquet")
    for episode in held_of(folder / given):
        replayed = json.loads(cli(*shlex.split(episode["command"])[1:-2], "--json").stdout)
        assert (replayed["run"], replayed["steps"]) == (episode["run"], episode["length"])
