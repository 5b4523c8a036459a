"""Files as people and their tools leave them."""

import json

import h5py
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, read_text, said, shape_of

pytestmark = quiet


@pytest.mark.parametrize("name", ["speed\n(m/s)", "a\r\nreward,done\nb", 'say "hi"\nstate'])
def test_a_column_name_with_a_line_break_survives_a_csv_export(tmp_path, name):
    tj.convert(tj.as_steps({"reward": [1.0, 2.0], "done": [0, 1], name: [3, 4]}), tmp_path / "steps.csv")
    assert tj.read(tmp_path / "steps.csv").select("reward", name).rows() == [(1, 3), (2, 4)]


def test_lines_are_counted_past_a_header_of_two_lines(tmp_path):
    with pytest.raises(tj.TrajframeError, match="line 4: reward is 'x'"):
        read_text(tmp_path, '"speed\n(m/s)",reward,done\n1,1,0\n1,x,1\n')


@pytest.mark.parametrize("title", ["", "My maze,,,,\n", "name,seed,size,walls,goal\nmaze,1,4,2,3\n\n"])
def test_a_row_whose_words_sound_like_roles_is_no_header(tmp_path, title):
    text = title + "trial,cell,move,landed,gain\n0,s0,a1,done,-1\n0,s1,a0,val,5\n"
    assert read_text(tmp_path, text, columns={"reward": "gain"}, time_limit=2)["reward"].to_list() == [-1, 5]


def test_lerobots_action_wins_over_its_further_action_features():
    frames = {"observation.state": np.ones((2, 3)), "action": np.ones((2, 4)), "action.gripper": [0.5, 0.25]}
    steps = tj.as_steps(frames | {"episode_index": [0, 0], "frame_index": [0, 1], "task_index": [0, 0]})
    assert steps.schema["action"].shape == (4,) and steps["action.gripper"].to_list() == [0.5, 0.25]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.npz", "a.hdf5", "a.parquet", "a.arrow"])
def test_a_git_lfs_pointer_is_refused_even_beside_real_steps(tmp_path, name):
    (tmp_path / "real.csv").write_text("reward,done\n1,1\n")
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'7' * 64}\nsize 4242\n")
    with pytest.raises(tj.TrajframeError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        tj.read(tmp_path)


@pytest.mark.parametrize("key", ["steps", "transitions"])
def test_json_episodes_may_hold_their_steps_as_objects(tmp_path, key):
    def episode(length, **own):
        steps = [{"obs": [k, 0.5], "action": k % 2, "reward": 1.0} for k in range(length)]
        return json.dumps({"goal": [7, 8], "reward": length, "terminated": False, "truncated": False, key: steps} | own)

    lines = [episode(2, truncated=True, final_obs=[2, 0.5]), episode(1), episode(3, terminated=True)]
    steps = read_text(tmp_path, "\n".join(lines), "log.jsonl")
    assert shape_of(steps) == [(2, "truncated"), (1, "unfinished"), (3, "terminated")]
    assert steps["reward"].to_list() == [1] * 6 and steps["episode_reward"].to_list() == [2, 2, 1, 3, 3, 3]
    assert steps["goal"].to_list() == [[7, 8]] * 6
    assert steps["final_state"].to_list() == [None, [2, 0.5], None, None, None, None]


def test_a_json_step_keeps_its_own_list_of_objects(tmp_path):
    line = json.dumps({"reward": 3, "done": True, "agents": [{"reward": 1}, {"reward": 2}]})
    assert read_text(tmp_path, f"{line}\n{line}", "log.jsonl")["reward"].to_list() == [3, 3]


@pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")
def test_robomimics_splits_are_no_masks_of_padding(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(2):
            for name in ("obs/object", "actions", "rewards"):
                file[f"data/demo_{number}/{name}"] = np.ones(3)
        file["mask/valid"] = file["mask/20_percent_valid"] = np.array([b"demo_1"])
    assert tj.read(tmp_path / "demos.hdf5")["mask/valid"].to_list() == [False] * 3 + [True] * 3


@pytest.mark.parametrize(("reward", "total"), [("reward", "ep_return"), ("reward", "reward"), ("gain", "ep_return")])
def test_a_summary_beside_steps_is_passed_over_whatever_columns_are_named(tmp_path, reward, total):
    keys = pl.DataFrame({"split": ["fit", "check"] * 2, "episode": [1, 1, 2, 2]})
    moves = keys.join(pl.DataFrame({"t": [0, 1], reward: 1.5}), how="cross")
    moves.write_csv(tmp_path / "moves.csv")
    keys.with_columns(pl.lit(3.0).alias(total), steps=2).write_csv(tmp_path / "totals.csv")
    columns = {"run": "split"} | ({"reward": reward} if reward == "gain" else {})
    steps, notes = said(lambda: tj.read(tmp_path, columns=columns))
    assert steps["reward"].to_list() == [1.5] * 8 and "totals.csv" in notes[0]


def test_parts_of_an_action_or_state_may_be_words(tmp_path):
    text = "gold,size,gold2,size2,reward,done\nBuy,1,Sell,2,1,0\nSell,2,Hold,3,2,1\n"
    steps = read_text(tmp_path, text, columns={"state": "gold,size", "next_state": "gold2,size2"})
    assert steps["state"].to_list() == [{"0": "Buy", "1": 1}, {"0": "Sell", "1": 2}]
    assert steps["final_state"].to_list() == [None, {"0": "Hold", "1": 3}]
    steps = read_text(tmp_path, "action,reward,done\n\"(2, 'left')\",1,0\n\"(5, 'right')\",2,1\n")
    assert steps["action"].to_list() == ["(2, 'left')", "(5, 'right')"]


@pytest.mark.parametrize("cell", ["(2.5)", "2.5-", "3 kg", "N/A"])
def test_numbers_that_cannot_be_read_are_no_words(tmp_path, cell):
    with pytest.raises(tj.TrajframeError, match=r"line 2: obs_1 is .* not a number"):
        read_text(tmp_path, f"obs_0,obs_1,reward,done\n0,{cell},1,0\n1,{cell},1,1\n")


def test_one_word_among_numbers_is_still_a_bad_cell(tmp_path):
    with pytest.raises(tj.TrajframeError, match="line 3"):
        read_text(tmp_path, 'action,reward,done\n"(2, 3)",1,0\n"(5, \'oops\')",2,1\n')
