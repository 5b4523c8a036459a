"""Each convention, named and unnamed, in plain tables. In state s, the action is s + 0.5 and pays s + 1."""

import json

import h5py
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, said, shape_of
from trajframe.formats import limits

pytestmark = [quiet, pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")]
LENGTHS = [3, 5, 4]
STATES = [10.0 * (number + 1) + step for number, length in enumerate(LENGTHS) for step in range(length)]
LAGGING = {"reset_first": ("action", "reward"), "final_last": (), "late_rewards": ("reward",)}


def logged(convention, filler=0.0, lengths=LENGTHS):
    """Rows with one more for each episode than it has steps."""
    episodes = []
    for number, length in enumerate(lengths):
        step = np.arange(length + 1)
        rows = {"obs": 10.0 * (number + 1) + step, "episode": np.full(length + 1, number), "t": step}
        for name, gain in (("action", 0.5), ("reward", 1)):
            rows[name] = np.insert(rows["obs"][:-1] + gain, 0 if name in LAGGING[convention] else length, filler)
        episodes.append(rows | {"first": step == 0, "done": step == length})
    return {name: np.concatenate([rows[name] for rows in episodes]) for name in episodes[0]}


def marked(rows, *marks):
    return {name: rows[name] for name in ("obs", "action", "reward", *marks)}


def transitions(states=STATES):
    states = np.array(states)
    return {"obs": states[:, None] * [1, -1], "action": states + 0.5, "reward": states + 1}


def assert_paired(steps, states=STATES):
    own = steps["state"].arr.first() if steps["state"].dtype.is_nested() else steps["state"]
    assert own.to_list() == list(states)
    assert (steps["action"] == own + 0.5).all() and (steps["reward"] == own + 1).all()


def lengths(steps):
    return tj.episodes(steps)["length"].to_list()


@pytest.mark.parametrize("marks", ["episode", "done", "first", "episode t done"])
@pytest.mark.parametrize("convention", LAGGING)
def test_clear_fillers_settle_the_convention_and_any_can_be_named(tmp_path, monkeypatch, convention, marks):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 250)
    np.savez(tmp_path / "a.npz", **marked(logged(convention), *marks.split()))
    steps, notes = said(lambda: tj.read(tmp_path / "a.npz"))
    assert len(notes) == 1 and f"generic+{convention} layout" in notes[0]
    assert_paired(steps)
    assert steps["final_state"].drop_nulls().to_list() == [13, 25, 34]
    rows = marked(logged(convention), *marks.split())
    rows["action"][rows["action"] == 0] = 7
    assert tj.as_steps(rows, layout=convention, run="a").equals(steps)


@pytest.mark.parametrize("convention", LAGGING)
def test_a_time_limit_counts_steps_and_not_rows(convention):
    steps = tj.as_steps(marked(logged(convention, lengths=[3, 3])), time_limit=3, layout=convention)
    assert shape_of(steps) == [(3, "truncated")] * 2


def test_a_convention_joins_any_layout():
    batch = {name: values.reshape(2, 4) for name, values in marked(logged("reset_first", lengths=[3, 3])).items()}
    assert_paired(tj.as_steps(batch, layout="padded+reset_first"), [10, 11, 12, 20, 21, 22])
    with pytest.raises(tj.TrajframeError, match="one of reset_first, final_last, late_rewards"):
        tj.as_steps(batch, layout="reset_first+final_last")


def test_an_unfinished_episode_has_no_final_row():
    rows = {name: values[:-2] for name, values in marked(logged("final_last"), "done").items()}
    steps = tj.as_steps(rows)
    assert_paired(steps, STATES[:-1])
    assert shape_of(steps)[-1] == (3, "unfinished")


@pytest.mark.parametrize(
    "values",
    [
        {"action": [0, 1, 0, 1] * 4, "reward": [0, 0, 0, 1] * 4},  # a fixed policy, and sparse rewards
        {"action": [0.0, 0.0, 0.5, 0.5] * 4, "reward": [0, 0, 1, 1] * 4},  # an operator who is slow to start
        {"action": [1, 2, 1, 2] * 4, "reward": [0, 1, 1, 1] * 4},
        {"action": [0.0, 0.5, 0.5, 0.5] * 3 + [0.5] * 4, "reward": [0, 1, 1, 1] * 4},
    ],
)
def test_zeros_that_are_steps_stay(values):
    table = pl.DataFrame(values | {"obs": range(16), "done": [0, 0, 0, 1] * 4})
    assert len(tj.as_steps(table)) == 16 and "filler_row" not in tj.check(table)["finding"]


def test_a_reset_line_may_have_no_action_and_a_reward_of_zero():
    rows = pl.DataFrame(marked(logged("reset_first"), "t"))
    assert_paired(tj.as_steps(rows.with_columns(pl.col("action").replace(0, None))))


def test_a_step_type_of_other_values_marks_nothing():
    arrays = transitions() | {"step_type": ["a", "b"] * 6, "discount": np.ones(12), "done": np.arange(12) == 11}
    assert_paired(tj.as_steps(arrays))


def test_an_episode_of_one_step_speaks_against_fillers():
    rows = {name: np.append(values, 1) for name, values in marked(logged("reset_first"), "done").items()}
    assert len(tj.as_steps(rows)) == 16


@pytest.mark.parametrize("convention", LAGGING)
def test_check_sees_the_same_fillers(tmp_path, convention):
    rows = marked(logged(convention), "done")
    table = pl.DataFrame(rows).rename({"obs": "state"})
    ((finding, count, remedy),) = tj.check(table).select("finding", "count", "remedy").rows()
    assert (finding, count) == ("filler_row", 3) and f"layout='{convention}'" in remedy
    assert tj.check(tj.as_steps(table, layout=convention)).is_empty()
    table.with_columns(reward=0).write_parquet(tmp_path / "sparse.parquet")
    assert tj.check(tmp_path, columns={"done": "done"})["finding"].to_list() == ["doubtful_reading"]
    assert tj.check(tmp_path, layout="generic").is_empty()


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        ({"traj_lengths": [3, 5, 4]}, None),
        ({"episode_starts": [0, 3, 8], "episode_lengths": [3, 5, 4]}, None),
        ({"episode_ends": [3, 8, 12]}, None),
        ({"end_idx": [2, 7, 11]}, None),
        ({"offsets": [0, 3, 8, 12]}, None),
        ({"n": [3, 5, 4]}, {"episode": "n"}),
        ({"n": [0, 3, 8]}, {"start": "n"}),
        ({"n": [3, 8]}, {"start": "n"}),
        ({"n": [3, 8, 12]}, {"done": "n"}),
    ],
)
def test_lengths_and_offsets(index, columns):
    steps = tj.as_steps(transitions() | index | {"seed": [7, 8, 9]}, columns=columns)
    assert_paired(steps)
    assert lengths(steps) == LENGTHS and steps["seed"].to_list() == np.repeat([7, 8, 9], LENGTHS).tolist()


def test_lengths_with_final_states_and_flags():
    arrays = transitions() | {"obs": logged("final_last")["obs"], "lengths": LENGTHS, "terminated": [1, 0, 1]}
    steps = tj.as_steps(arrays)
    assert_paired(steps)
    assert shape_of(steps) == [(3, "terminated"), (5, "truncated"), (4, "terminated")]
    with pytest.raises(tj.TrajframeError, match="nor lengths or offsets that cover them"):
        tj.as_steps(transitions() | {"n": [3, 5, 9]}, columns={"episode": "n"})


def ring(count, capacity):
    """A buffer after `count` steps of episodes of four."""
    arrays = transitions(np.arange(count) + 1.0) | {"done": np.arange(count) % 4 == 3}
    buffer = {name: np.zeros((capacity, *values.shape[1:]), values.dtype) for name, values in arrays.items()}
    for row in range(count):
        for name, values in arrays.items():
            buffer[name][row % capacity] = values[row]
    return buffer


@pytest.mark.parametrize("numbers", [{}, {"size": 6}, {"ptr": 6}, {"pos": 6, "full": False}])
def test_a_buffer_is_read_as_far_as_it_is_filled(tmp_path, numbers):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(ring(6, 11) | numbers)
    assert_paired(tj.read(tmp_path / "a.h5"), range(1, 7))


def test_a_table_that_was_made_of_a_buffer_is_read_as_far_as_it_is_filled(tmp_path):
    table = pl.DataFrame(ring(6, 11))
    table.select(pl.exclude("obs"), obs_0=pl.col("obs").arr.first(), obs_1=0).write_csv(tmp_path / "a.csv")
    for steps in (tj.as_steps(table), tj.read(tmp_path / "a.csv"), tj.read(tmp_path, columns={"filled": 6})):
        assert_paired(steps, range(1, 7))
    assert len(tj.as_steps(table, columns={"filled": None})) == 11
    assert len(tj.as_steps(pl.concat([table[-1:], table]))) == 12  # a blank state is then no sign


def test_offsets_need_not_cover_the_unfilled_rows():
    assert lengths(tj.as_steps(marked(ring(8, 11)) | {"episode_ends": [4, 8]})) == [4, 4]


def test_a_number_that_nothing_bears_out_cuts_no_rows():
    with pytest.warns(tj.TrajframeWarning, match="size may say how far"):
        assert len(tj.as_steps(ring(11, 11) | {"size": 5})) == 11
    assert len(tj.as_steps(ring(11, 11) | {"pos": 5, "full": False})) == 5
    assert_paired(tj.as_steps(ring(11, 11) | {"idx": 5, "size": 11}), range(1, 12))
    assert len(tj.as_steps(ring(11, 11) | {"size": 5}, columns={"filled": "size"})) == 5
    assert len(tj.as_steps(ring(6, 11), columns={"filled": None})) == 11


@pytest.mark.parametrize(
    ("numbers", "columns"),
    [({"ptr": 6, "size": 11}, None), ({"pos": 6, "full": True}, None), ({"mem_cntr": 17}, None), ({}, {"pointer": 6})],
)
def test_a_wrapped_buffer_is_read_from_its_oldest_row(numbers, columns):
    steps = tj.as_steps(ring(17, 11) | numbers, columns=columns)
    assert_paired(steps, range(7, 18))
    assert tj.episodes(steps).select("length", "complete").rows() == [(2, False), (4, True), (4, True), (1, False)]


def test_files_of_arrays_go_on_if_their_next_states_do_or_the_caller_says(tmp_path):
    arrays = transitions() | {"done": np.isin(range(12), [2, 7, 11])}
    for folder, more in (("bare", {}), ("next", {"next_obs": arrays["obs"] + [1, -1]})):
        (tmp_path / folder).mkdir()
        for start in (0, 5, 10):
            np.savez(tmp_path / folder / str(start), **{k: v[start : start + 5] for k, v in (arrays | more).items()})
    assert lengths(tj.read(tmp_path / "next")) == lengths(tj.read(tmp_path / "bare", layout="continued")) == LENGTHS
    steps, notes = said(lambda: tj.read(tmp_path / "bare"))
    assert lengths(steps) == lengths(tj.read(tmp_path / "next", layout="separate")) == [3, 2, 3, 2, 2]
    assert "layout='continued'" in notes[0]


def test_a_next_state_is_known_by_its_values():
    states = np.array(STATES)
    assert lengths(tj.as_steps({"obs": states, "reward": states, "after": states + 1})) == LENGTHS


def test_a_sound_source_gets_one_note(tmp_path):
    for number in range(6):
        arrays = transitions() | {"terminal": np.arange(12) == 11, "goals": np.ones(2), "infos": np.array([None] * 12)}
        (tmp_path / f"seed{number % 2}").mkdir(exist_ok=True)
        np.savez(tmp_path / f"seed{number % 2}/{number}.npz", **arrays)
    (tmp_path / "config.json").write_text('{"lr": 1}')
    (note,) = said(lambda: tj.read(tmp_path))[1]
    assert note.count("left out goals") == note.count("read in the generic layout") == 1


def dreamer_rows(convention):
    rows = logged(convention)
    flags = {"is_first": rows["first"], "is_last": rows["done"], "is_terminal": rows["done"] & (rows["episode"] != 1)}
    return {"vector": rows["obs"], "action": rows["action"], "reward": rows["reward"]} | flags


ENDINGS = [(3, "terminated"), (5, "truncated"), (4, "terminated")]


def test_dreamer_v3_chunks_follow_their_successors(tmp_path):
    """As embodied/core/chunk.py and replay.py save them. Chunks of two rows mostly hold no episode's edge."""
    rows = dreamer_rows("late_rewards") | {"stepid": np.ones((15, 20), np.uint8)}
    for worker in "ab":
        for start in range(0, 15, 2):
            chunk = {name: values[start : start + 2] for name, values in rows.items()}
            name = f"20250101T0000{start:02}F000000-{worker}{start}-{worker}{start + 2}-{len(chunk['reward'])}.npz"
            np.savez_compressed(tmp_path / name, **chunk)
    steps, notes = said(lambda: tj.read(tmp_path))
    assert_paired(steps, STATES * 2)
    assert shape_of(steps) == ENDINGS * 2 and len(notes) == 1
    next(tmp_path.glob("*-a6-a8-*")).unlink()
    steps = tj.read(tmp_path)
    assert (steps["reward"] == steps["state"] + 1).all() and tj.episodes(steps)["complete"].sum() == 5


@pytest.mark.parametrize("tool", ["dreamerv3-torch", "drq"])
def test_a_file_for_each_episode_that_opens_with_its_reset(tmp_path, tool):
    """As dreamerv3-torch's tools.simulate and DrQ-v2's ReplayBufferStorage save them."""
    rows = dreamer_rows("reset_first")
    rows["discount"] = 1.0 - rows["is_terminal"]
    del rows["is_last"]
    if tool == "drq":
        rows = {"observation": rows["vector"]} | {name: rows[name][:, None] for name in ("reward", "discount")}
        rows["action"] = logged("reset_first")["action"]
    for number, own in enumerate(np.split(np.arange(15), [4, 10])):
        name = f"20250101T00000{number}-{number:032x}-{len(own)}.npz"
        np.savez_compressed(tmp_path / name, **{name: values[own] for name, values in rows.items()})
    assert_paired(steps := tj.read(tmp_path))
    assert shape_of(steps) == ENDINGS


@pytest.mark.parametrize("convention", LAGGING)
def test_step_types(tmp_path, convention):
    rows, ends = logged(convention), dreamer_rows(convention)["is_terminal"]
    kinds = {"step_type": 1 - rows["first"] + rows["done"], "discount": 1.0 - ends}
    if convention == "final_last":  # TF-Agents' trajectories
        kinds |= {"next_step_type": np.roll(kinds["step_type"], -1), "discount": np.roll(kinds["discount"], -1)}
    pl.DataFrame(marked(rows) | kinds).write_csv(tmp_path / "a.csv")
    for steps in (tj.as_steps(marked(rows) | kinds), tj.read(tmp_path / "a.csv")):
        assert_paired(steps)
        assert shape_of(steps) == ENDINGS and not (steps["terminated"] & steps["truncated"]).any()


def test_d3rlpy_ends_episodes_by_episode_terminals_alone():
    ends = np.isin(range(12), [2, 7, 11])
    steps = tj.as_steps(transitions() | {"episode_terminals": ends * 1.0, "terminals": np.isin(range(12), [1, 2, 11])})
    assert shape_of(steps) == ENDINGS


def test_ogbench_single_tasks_end_at_time_limits_though_other_masks_mark_terminations():
    ends, states = np.arange(12) % 4 == 3, np.arange(12.0)
    arrays = {"observations": states, "next_observations": states + 1, "actions": states, "rewards": states}
    solved = tj.as_steps(arrays | {"terminals": ends, "masks": 1.0 - np.isin(states, [2, 3])})
    assert shape_of(solved) == [(4, "truncated")] * 3
    assert shape_of(tj.as_steps(arrays | {"terminals": ends, "masks": 1.0 - ends})) == [(4, "terminated")] * 3


@pytest.mark.parametrize("written", [6, 14])
def test_a_torchrl_buffer_with_time_and_lanes(tmp_path, written):
    lanes, storage = ring(written, 9), tmp_path / "storage"
    (storage / "next").mkdir(parents=True)
    for folder, names in ((storage, ("obs", "action")), (storage / "next", ("reward", "done"))):
        meta = {"shape": [9, 2]}
        for name in names:
            (values := np.stack([lanes[name]] * 2, axis=1)).tofile(folder / f"{name}.memmap")
            meta[name] = {"shape": values.shape, "dtype": f"torch.{values.dtype}"}
        (folder / "meta.json").write_text(json.dumps(meta))
    (storage / "storage_metadata.json").write_text(json.dumps({"len": 2 * min(written, 9)}))
    (tmp_path / "writer").mkdir()
    (tmp_path / "writer/metadata.json").write_text(json.dumps({"cursor": written % 9, "write_count": written}))
    steps = tj.read(tmp_path).filter(lane=1)
    assert_paired(steps, range(max(1, written - 8), written + 1))
    assert tj.episodes(steps).filter("complete")["length"].to_list() == [4]
