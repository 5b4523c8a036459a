import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajframe as tj
from tests.formats.samples import quiet, read_text, said, shape_of
from trajframe.formats import limits

pytestmark = quiet
ENDED, CUT, OPEN = "terminated", "truncated", "unfinished"


def steps_of(time_limit=None, columns=None, **markers):
    length = len(next(iter(markers.values())))
    return tj.as_steps(pl.DataFrame({"reward": range(length), **markers}), time_limit=time_limit, columns=columns)


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ({"done": [1, 1, 0, 1]}, [(1, ENDED), (1, ENDED), (2, ENDED)]),
        ({"done": [0, 1, 1, 0], "time_limit": 2}, [(2, CUT), (1, ENDED), (1, OPEN)]),
        ({"done": [1, 1, 0], "timeouts": [0, 1, 1]}, [(1, ENDED), (1, CUT), (1, CUT)]),
        ({"done": [1, 1], "terminated": [0, 1]}, [(1, CUT), (1, ENDED)]),
        ({"terminated": [1, 0], "truncated": [1, 0]}, [(1, ENDED), (1, OPEN)]),
        ({"terminals": [0, 0, 0, 1, 0], "time_limit": 2}, [(2, CUT), (2, ENDED), (1, OPEN)]),
        ({"episode_starts": [1, 0, 1], "time_limit": 2}, [(2, CUT), (1, ENDED)]),
        ({"t": [0, 1, 0, 0]}, [(2, ENDED), (1, ENDED), (1, ENDED)]),
        ({"steps": [1.0, 2.0, 1.0]}, [(2, ENDED), (1, ENDED)]),
        ({"episode_id": ["b", "a", "b"]}, [(2, ENDED), (1, ENDED)]),
        ({"episode": [4, 4, 5], "done": [0, 0, 1]}, [(2, OPEN), (1, ENDED)]),
        ({"x": [0, 0, 0], "time_limit": 2}, [(2, CUT), (1, OPEN)]),
        ({"env": [0, 1, 0, 1], "done": [0, 1, 1, 0]}, [(2, ENDED), (1, ENDED), (1, OPEN)]),
        ({"env_index": [0, 1, 0, 1], "episode": [0, 0, 0, 1]}, [(2, ENDED), (1, ENDED), (1, ENDED)]),
        ({"env_id": ["a", "b", "a", "b"], "done": [0, 0, 1, 1]}, [(2, ENDED), (2, ENDED)]),
        ({"episode_starts": [0, 0, 1], "time_limit": 2}, [(2, CUT), (1, ENDED)]),
        ({"t": ["00", "01", "00"]}, [(2, ENDED), (1, ENDED)]),
        ({"t": [0.0, 0.02, 0.04], "done": [0, 1, 0]}, [(2, ENDED), (1, OPEN)]),
    ],
)
def test_episodes_and_their_endings(markers, expected):
    steps = steps_of(**markers)
    assert shape_of(steps) == expected
    assert steps["step"].to_list() == [step for length, _ in expected for step in range(length)]


@pytest.mark.parametrize("markers", [{"episode": [0, 0, 1, 1]}, {"done": [0, 1, 0, 1]}])
def test_a_counter_that_never_restarts_is_the_clock(markers):
    steps = steps_of(timestep=[10, 11, 12, 13], **markers)
    assert steps["step"].to_list() == [0, 1, 0, 1] and steps["global_step"].to_list() == [10, 11, 12, 13]


@pytest.mark.parametrize("markers", [{"episode_starts": [0, 0, 1]}, {"t": [5, 6, 0]}])
def test_an_episode_without_its_head_is_not_complete(markers):
    assert tj.episodes(steps_of(**markers))["complete"].to_list() == [False, True]


def test_integer_ids_are_kept_and_others_ride_along():
    assert steps_of(eps_id=[90, 90, 7])["episode"].to_list() == [90, 90, 7]
    assert steps_of(episode=["x", "y"]).select("episode", "source_episode").rows() == [(0, "x"), (1, "y")]


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({"episode": [0, 0, 0], "t": [0, 1, 3]}, "row 2: t goes from 1 to 3"),
        ({"episode": [0, 0, 0], "t": [0, 1, 0]}, "row 2: this episode already has a row where t is 0"),
        ({"t": [0, 0, 1, 1]}, 'row 3: an episode seems to begin where t is 1.*columns={"lane"'),
        ({"episode": [0, 0], "done": [1, 0]}, "row 1: this episode goes on"),
        ({"done": [0, 0, 1], "time_limit": 2}, "row 2: this episode runs past the time limit"),
        ({"done": [0, 0], "terminated": [0, 1]}, "row 1: done disagrees with terminated"),
        ({"done": [1], "columns": {"r": "reward"}}, 'Did you mean columns={"reward": "r"}'),
        ({"done": [1], "columns": {"reward": "gain"}}, "no column 'gain'"),
    ],
)
def test_contradictions_are_refused(markers, message):
    with pytest.raises(tj.TrajframeError, match=message):
        steps_of(**markers)


@pytest.mark.parametrize(
    "marks", [("episode", "0,0,0,1,1"), ("done", "0,1,,1,"), ("done", "0,0,1,0,1"), ("t", "0,1,,0,1")]
)
def test_a_last_line_with_only_a_state_is_the_final_state(tmp_path, marks):
    rows = zip(["0,1,1", "1,1,1", "2,,", "5,0,1", "6,,"], marks[1].split(","), strict=True)
    steps = read_text(tmp_path, "\n".join([f"obs_0,action,reward,{marks[0]}", *map(",".join, rows)]))
    assert steps["final_state"].to_list() == [None, [2], [6]] and shape_of(steps) == [(2, ENDED), (1, ENDED)]


def test_a_first_line_with_only_a_state_is_a_reset_if_every_episode_has_one(tmp_path):
    steps = read_text(tmp_path, "episode,obs,action,reward\n0,0,,\n0,1,2,3\n")
    assert steps.select("state", "action", "reward", "final_state").rows() == [(0, 2, 3, 1)]
    with pytest.raises(tj.TrajframeError, match="line 2: reward and action are empty"):
        read_text(tmp_path, "episode,obs,action,reward\n0,0,,\n0,1,1,1\n1,0,1,1\n")


def test_next_states_give_final_states_and_show_unflagged_ends():
    steps, notes = said(lambda: steps_of(obs=[0, 1, 0, 1], next_obs=[1, 2, 1, 2], terminals=[0, 0, 0, 1]))
    assert steps["final_state"].to_list() == [None, 2, None, 2] and "at 1 step within episodes" in notes[-1]


@settings(max_examples=40)
@given(
    lengths=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=4), min_size=1, max_size=3),
    marks=st.sampled_from(
        ["episode", "episode t", "lane done", "lane t", "lane first", "lane local", "lane local t done"]
    ),
    chunk=st.sampled_from([30, 100, 10**6]),
    seed=st.integers(0, 99),
)
def test_interleaved_lanes_come_apart_in_chunks_of_any_size(tmp_path_factory, lengths, marks, chunk, seed):
    waiting = [
        [(lane, index, step, length) for index, length in enumerate(own) for step in range(length)]
        for lane, own in enumerate(lengths)
    ]
    turns = np.random.default_rng(seed).permutation([lane for lane, rows in enumerate(waiting) for _ in rows])
    table = pl.DataFrame([waiting[lane].pop(0) for lane in turns], ["lane", "local", "t", "length"], orient="row")
    table = table.with_columns(
        episode=pl.format("e{}-{}", "lane", "local"),
        done=pl.col("t") + 1 == pl.col("length"),
        first=pl.col("t") == 0,
        reward=100 * pl.col("lane") + 10 * pl.col("local") + pl.col("t"),
    )
    text = table.select("reward", *marks.split()).rename({"local": "ep"}, strict=False).write_csv()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "CHUNK_BYTES", chunk)
        steps = read_text(tmp_path_factory.mktemp("lanes"), text)
    expected = table.group_by("episode", maintain_order=True).agg("reward")["reward"].to_list()
    assert steps.group_by("episode", maintain_order=True).agg("reward")["reward"].to_list() == expected
    assert steps["step"].to_list() == (steps["reward"] % 10).to_list() and steps["done"].sum() == len(expected)


def test_a_shuffled_table_with_keys_comes_back_in_order():
    table = pl.DataFrame({"episode": np.arange(12) // 4, "step": np.arange(12) % 4, "reward": np.arange(12)})
    assert tj.as_steps(table.sample(fraction=1, shuffle=True, seed=0)).equals(tj.as_steps(table))
