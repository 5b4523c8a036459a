import base64
import json
import os
import shlex
import shutil
import zlib

import numpy as np
import polars as pl
import pytest
from pytest import approx

import trajframe as tj
from tests.analysis.tables import counting, earning, store
from tests.plot.test_files import HOSTILE, Page
from trajframe.plot import browser

PICTURES = np.random.default_rng(0).integers(256, size=(5, 10, 12, 3), dtype=np.uint8)


def report(source, tmp_path, **options):
    """The page's text, and its episodes."""
    page = Page(tj.plot.report(source, tmp_path / "report.html", **options))
    [held] = [json.loads(given["data-episodes"]) for _, given in page.tags if "data-episodes" in given]
    return " ".join(page.texts), held


def lines(episode):
    return {line["name"]: line["values"] for panel in episode["panels"] for line in panel}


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
    changes = np.frombuffer(zlib.decompress(base64.b64decode(episode["frames"]["data"])), np.uint8)
    assert (changes.reshape(PICTURES.shape).cumsum(axis=0, dtype=np.uint8) == PICTURES).all()
    assert list(lines(episode)) == ["action", "reward"]


def test_the_page_compares_groups_and_lists_findings(tmp_path):
    for seed in range(24):
        steps = earning([seed, seed]).with_columns(logprob=np.nan if seed == 3 else -1.0)
        store(steps, tmp_path / "runs", f"s{seed}", group="low" if seed < 12 else "high")
    text, held = report(tmp_path / "runs", tmp_path)
    assert "17.5 [" in text and "0.0 [0.0, 0.0]" in text
    assert "error not_finite s3" in text
    assert len(held) == 48
    assert "finds nothing wrong in 1 run" in report(tmp_path / "runs", tmp_path, run="s4")[0]


@pytest.fixture
def chromium(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["disable-gpu", "disable-quic", "disable-background-networking", "disable-component-update", "disable-sync"]
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path / 'profile'}", "window-size=1400,1000", *quiet]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


@pytest.mark.slow
def test_a_reader_sorts_filters_and_opens_episodes_with_no_network(tmp_path, chromium):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.wait import WebDriverWait

    def find(selector):
        return chromium.find_elements("css selector", selector)

    def returns():
        return [cell.text for cell in find(".list td:nth-child(4)")]

    talk = counting([3, 2], rewards=[5, 1], run=HOSTILE[0]).with_columns(action=pl.lit(HOSTILE[3]))
    store(talk.drop("run"), tmp_path / "runs", "talk", group=HOSTILE[0])
    store(counting([5]).with_columns(state=PICTURES), tmp_path / "runs", "pictures")
    chromium.get(tj.plot.report(tmp_path / "runs", tmp_path / "report.html").as_uri())
    WebDriverWait(chromium, 60).until(lambda _: len(find("svg.marks")) == len(find("script[type='application/json']")))

    assert returns() == ["15", "5", "2"]
    assert find(".list td:nth-child(2)")[0].text == HOSTILE[0] and find(".words")[0].text == HOSTILE[3]
    find(".list th button")[3].click()
    assert returns() == ["2", "5", "15"]
    find("input[name=text]")[0].send_keys("talk")
    assert returns() == ["2", "15"]
    find("input[name=most]")[0].send_keys("10")
    assert returns() == ["2"]
    find(".list tbody tr")[0].click()
    find(".detail input")[0].send_keys(Keys.ARROW_RIGHT)
    assert find(".detail h3")[0].text == "Episode 1 of talk"
    assert [reading.text for reading in find(".names b")] == ["4", "-4", "1"]
    assert "talk --episode 1" in find(".detail code")[0].text

    find("input[name=text]")[0].send_keys(Keys.BACKSPACE * 4)
    find(".list tbody tr")[1].click()
    find(".play")[0].click()
    WebDriverWait(chromium, 30).until(lambda _: "at step 4" in find(".frame p")[0].text)
    script = "return [...document.querySelector('.frame canvas').getContext('2d').getImageData(0, 0, 12, 10).data]"
    assert (np.reshape(chromium.execute_script(script), (10, 12, 4))[..., :3] == PICTURES[4]).all()
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []
    assert chromium.get_log("browser") == []
