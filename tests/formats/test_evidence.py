"""Columns that play no role, held against the episodes. Following any advice must give the right table."""

import json
import re

import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, read_text, shape_of
from trajframe.formats import limits

pytestmark = [quiet, pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")]
ENDS, STARTS = np.array([0, 0, 1, 0, 1]), np.array([1, 0, 0, 1, 0])
IDS = [0, 0, 0, 1, 1]


def table(**columns):
    return pl.DataFrame(columns).with_columns(reward=pl.int_range(pl.len()))


def lengths(steps):
    return [length for length, _ in shape_of(steps)]


@pytest.mark.parametrize(
    "columns",
    [
        {"not_done": 1 - ENDS},
        {"masks": 1.0 - ENDS},
        {"nonterminal": (1 - ENDS)[:, None]},
        {"game_over": ENDS},
        {"endOfEpisode": ["no", "no", "yes", "no", "yes"]},
        {"is_last": ENDS, "new_episode": STARTS},
        {"new_episode": STARTS},
        {"obs": [0, 1, 2, 0, 1], "next_obs": [1, 2, 3, 1, 2]},
    ],
    ids=lambda columns: next(iter(columns)),
)
@pytest.mark.parametrize("chunk", [20, limits.CHUNK_BYTES])
def test_evidence_that_is_all_there_is_ends_episodes_and_else_may_agree(tmp_path, monkeypatch, columns, chunk):
    monkeypatch.setattr(limits, "CHUNK_BYTES", chunk)
    for rows in (table(**columns), table(**columns, done=ENDS), table(**columns, episode=IDS)):
        rows.write_parquet(tmp_path / "a.parquet")
        assert shape_of(tj.read(tmp_path / "a.parquet")) == [(3, "terminated"), (2, "terminated")]


@pytest.mark.parametrize(
    ("columns", "right"),
    [
        ({"terminal": [0, 0, 0, 0, 1], "episode_over": ENDS}, [(3, "truncated"), (2, "terminated")]),
        ({"done": [0, 0, 0, 0, 1], "timed_out": [0, 0, 1, 0, 0]}, [(3, "truncated"), (2, "terminated")]),
        ({"done": ENDS, "time_limit_reached": [0, 0, 1, 0, 0]}, [(3, "truncated"), (2, "terminated")]),
        ({"dones_float": ENDS, "masks": [1, 1, 1, 1, 0]}, [(3, "truncated"), (2, "terminated")]),
        ({"episode": IDS, "finished": [0, 0, 1, 0, 0]}, [(3, "terminated"), (2, "unfinished")]),
        ({"done": [0, 0, 0, 0, 1], "is_init": STARTS}, [(3, "unfinished"), (2, "terminated")]),
        ({"episode": IDS, "valid": [1, 1, 0, 1, 1]}, [(2, "terminated")] * 2),
        ({"episode": IDS, "mask": [1, 0, 0, 1, 1]}, [(1, "terminated"), (2, "terminated")]),
        ({"done": [0, 1, 0, 0, 1], "is_pad": [0, 0, 1, 0, 0]}, [(2, "terminated")] * 2),
        ({"done": [0, 0, 1, 1], "agent": list("abab")}, [(2, "terminated")] * 2),
        ({"episode": [0, 1, 0, 1], "seed": [1, 1, 2, 2], "action": [0] * 4}, [(1, "terminated")] * 4),
    ],
    ids=range(11),
)
def test_a_disagreement_names_the_options_that_settle_it(columns, right):
    rows = table(**columns)
    with pytest.warns(tj.TrajframeWarning) as caught:
        before = tj.as_steps(rows)
    message = str(caught.pop(tj.TrajframeWarning).message)
    use, keep = (json.loads(text.replace("None", "null")) for text in re.findall(r"columns=(\{.*?\})", message))
    assert shape_of(tj.as_steps(rows, columns=use)) == right
    assert tj.as_steps(rows, columns=keep).equals(before)


@pytest.mark.parametrize(
    "columns",
    [
        {"end_effector_closed": [1, 0, 0, 1, 0], "success": [0, 1, 1, 0, 0], "agent": list("aaabb")},
        {
            "env_step": range(5),
            "time_at_end": [0.5, 1, 0, 2, 1],
            "action_mask": np.eye(5)[:, :2],
            "valid": [1] * 5,
            "reset": ENDS,
        },
    ],
)
def test_columns_that_only_sound_alike_give_no_warning(columns):
    assert lengths(tj.as_steps(table(done=ENDS, **columns))) == [3, 2]


def test_two_columns_can_make_a_lane():
    rows = table(episode=[0] * 8, worker=[0, 1] * 4, player_id=[0, 0, 1, 1] * 2)
    with pytest.warns(tj.TrajframeWarning, match='"lane": "worker,player_id".*name the layout'):
        tj.as_steps(rows)
    assert lengths(tj.as_steps(rows, columns={"lane": "worker,player_id"})) == [2] * 4
    assert lengths(tj.as_steps(rows, layout="generic")) == [4] * 2


def test_a_flag_that_stays_set_is_doubted_but_short_episodes_are_not():
    with pytest.warns(tj.TrajframeWarning, match="done stays set"):
        tj.as_steps(table(done=[0, 0, 0, 1, 1, 1] * 2))
    assert len(tj.episodes(tj.as_steps(table(done=[0, 0, 0, 1, 1, 1] * 2), layout="generic"))) == 6
    for chance in (0.1, 0.3, 0.5, 0.7, 1):
        tj.as_steps(table(done=np.random.default_rng(0).random(2000) < chance))


def test_a_flag_that_stays_set_within_an_id_can_be_left_out():
    rows = table(episode=IDS, done=[0, 1, 1, 0, 1])
    with pytest.raises(tj.TrajframeError, match=r'stays set, as one of success does, columns=\{"done": None\}'):
        tj.as_steps(rows)
    assert lengths(tj.as_steps(rows, columns={"done": None})) == [3, 2]


def test_a_flag_that_goes_on_at_a_time_out_needs_only_the_limit():
    for goes_on in ([1, 1, 1, 1, 0], [1, 1, 0, 1, 0]):
        steps = tj.as_steps(table(alive=goes_on), columns={"not_done": "alive"}, time_limit=3)
        assert shape_of(steps) == [(3, "truncated"), (2, "terminated")]


def test_next_states_that_never_follow_make_no_episodes():
    rows = table(obs=[0, 5, 1, 6, 2, 7], next_obs=[1, 6, 2, 7, 3, 8], copy=[0, 1] * 3)
    with pytest.raises(tj.TrajframeError, match=r"seldom the next row's obs.*lane"):
        tj.as_steps(rows)
    assert lengths(tj.as_steps(rows, columns={"lane": "copy"})) == [3, 3]


def test_a_row_whose_state_is_as_long_as_an_episode_is_doubted():
    rows = table(obs=np.zeros((2, 9, 3)), action=np.zeros((2, 9)), done=[1, 1])
    with pytest.warns(tj.TrajframeWarning, match="are 9 long, as if it held an episode"):
        tj.as_steps(rows)
    assert lengths(tj.as_steps(rows.drop("reward"), layout="episodes")) == [9, 9]


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("state", ["0:2", "0,1", [0, 1], ["column_1", "column_2"]])
def test_a_file_without_a_header_has_its_columns_named_by_position(tmp_path, separator, state):
    text = "# no names\n0.5 1 2 0\n1.5 2 3 1\n".replace(" ", separator)
    with pytest.raises(tj.TrajframeError, match=r"no header.*by position, from 0"):
        read_text(tmp_path, text)
    steps = read_text(tmp_path, text, columns={"state": state, "reward": 2, "done": "3"})
    assert steps.select("state", "reward", "done").rows() == [([0.5, 1], 2, False), ([1.5, 2], 3, True)]


def test_masks_with_several_zeros_in_a_row_are_not_taken_for_ends():
    with pytest.raises(tj.TrajframeError, match="nothing says where episodes end"):
        tj.as_steps(table(masks=[1, 1, 1, 0, 0]))
