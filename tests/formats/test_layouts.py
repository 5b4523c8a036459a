"""The same three episodes, saved as each tool saves them. States and actions count, so that a shift by a row shows."""

import json

import h5py
import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet, said, shape_of
from trajframe.formats import limits
from trajframe.formats.layouts.known import NAMES

pytestmark = [quiet, pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")]
LENGTHS, ENDED = (3, 5, 2), (True, False, True)
SHAPE = [(3, "terminated"), (5, "truncated"), (2, "terminated")]
# Each has one more state than steps.
EPISODES = [
    {
        "states": (10.0 * number + np.arange(length + 1))[:, None] * [1, -1],
        "actions": (10.0 * number + np.arange(length))[:, None] + [0.25, 0.5],
        "rewards": 10.0 * number + np.arange(length) + 1,
        "last": np.arange(length) == length - 1,
        "terminated": (np.arange(length) == length - 1) & ended,
    }
    for number, (length, ended) in enumerate(zip(LENGTHS, ENDED, strict=True))
]


def joined(pick):
    return np.concatenate([pick(episode) for episode in EPISODES])


STATES, NEXT = joined(lambda e: e["states"][:-1]), joined(lambda e: e["states"][1:])
ACTIONS, REWARDS, LAST, TERMINATED = (
    np.concatenate([episode[name] for episode in EPISODES]) for name in ("actions", "rewards", "last", "terminated")
)
IDS, STEPS = np.repeat(range(3), LENGTHS), np.concatenate([np.arange(length) for length in LENGTHS])
VALID = np.arange(5) < np.array(LENGTHS)[:, None]


def padded(values):
    batch = np.zeros((3, 5, *values.shape[1:]), values.dtype)
    batch[VALID] = values
    return batch


def save(folder, arrays, suffix="npz"):
    if suffix == "npz":
        np.savez(folder / "a.npz", **arrays)
    elif suffix == "h5":
        with h5py.File(folder / "a.h5", "w") as file:
            file.update(arrays)
    else:
        table = pl.DataFrame({name: np.asarray(values).tolist() for name, values in arrays.items()})
        (table.write_parquet if suffix == "parquet" else table.write_ndjson)(folder / f"a.{suffix}")
    return folder / f"a.{suffix}"


def check(source, layout, *, shape=SHAPE, has_finals=False, has_rewards=True, **options):
    """It reads as the three episodes, and the same when the layout that the note names is given."""
    read = tj.as_steps if isinstance(source, dict | list) else tj.read
    steps, messages = said(lambda: read(source, **options))
    assert any(f"read in the {layout} layout" in message for message in messages)
    assert steps.equals(read(source, **options | {"layout": layout}))
    assert shape_of(steps.with_columns(reward=0)) == shape and steps["step"].to_list() == STEPS.tolist()
    assert steps["state"].to_list() == STATES.tolist() and steps["action"].to_list() == ACTIONS.tolist()
    assert steps["reward"].to_list() == (REWARDS.tolist() if has_rewards else [None] * 10)
    assert steps["final_state"].drop_nulls().to_list() == (NEXT[LAST].tolist() if has_finals else [])
    return steps


@pytest.fixture(params=[pytest.param(100, marks=pytest.mark.slow), limits.CHUNK_BYTES], autouse=True)
def chunks_of_any_size(request, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", request.param)


def write_lerobot(root, version, **features):
    keys = {"frame_index": STEPS, "episode_index": IDS, "index": range(10), "task_index": IDS % 2}
    frames = pl.DataFrame({"observation.state": STATES, "action": ACTIONS, "timestamp": STEPS / 10} | keys | features)
    tasks = pl.DataFrame({"task_index": [0, 1], "task": ["pick", "place"]})
    names = ["episode_000000", "episode_000001", "episode_000002"] if version == "v2.1" else ["file-000"] * 3
    for chunk, (name, rows) in enumerate(zip(names, frames.partition_by("episode_index"), strict=True)):
        (root / f"data/chunk-00{chunk}").mkdir(parents=True)
        rows.write_parquet(root / f"data/chunk-00{chunk}/{name}.parquet")
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": version, "fps": 10}))
    (root / "meta/stats.json").write_text(json.dumps({name: {"min": [0], "max": [1]} for name in frames.columns}))
    if version == "v2.1":
        tasks.write_ndjson(root / "meta/tasks.jsonl")
    else:
        tasks.rename({"task": "__index_level_0__"}).write_parquet(root / "meta/tasks.parquet")
    return root


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(tmp_path, version):
    stays_set = TERMINATED | np.roll(TERMINATED, -1)
    root = write_lerobot(tmp_path / "arm", version, **{"next.reward": REWARDS, "next.done": stays_set})
    steps = check(root, "lerobot")
    assert steps["task"].to_list() == ["pick"] * 3 + ["place"] * 5 + ["pick"] * 2
    assert steps["index"].to_list() == list(range(10)) and steps["run"].unique().to_list() == ["arm"]
    assert tj.read(root / "data/chunk-001").select("episode", "task").unique().rows() == [(1, "place")]
    assert not any("passed over" in note for note in said(lambda: tj.read(root))[1])


def test_lerobot_without_rewards(tmp_path):
    root = write_lerobot(tmp_path, "v3.0", **{"next.success": TERMINATED})
    check(root, "lerobot", shape=[(length, "terminated") for length in LENGTHS], has_rewards=False)
    assert tj.read(root, columns={"reward": "next.success"})["reward"].to_list() == TERMINATED.tolist()


def test_robomimic(tmp_path):
    arrays = {"mask/train": np.array([b"demo_0", b"demo_10"])}
    for number, episode in zip((0, 2, 10), EPISODES, strict=True):
        own = {"actions": episode["actions"], "rewards": episode["rewards"], "states": episode["actions"] * 0}
        own |= {"obs": episode["states"][:-1], "next_obs": episode["states"][1:]}
        own["dones"] = episode["terminated"] | np.roll(episode["terminated"], -1)
        arrays |= {f"data/demo_{number}/{name}": values for name, values in own.items()}
    steps = check(save(tmp_path, arrays, "h5"), "robomimic", has_finals=True)
    assert steps.select("episode", "mask/train").unique(maintain_order=True).rows() == [(0, 1), (2, 0), (10, 1)]
    parts = {name.replace("obs", "obs/arm"): values for name, values in arrays.items()}
    assert tj.read(save(tmp_path, parts, "h5"))["final_state"][2] == {"arm": [3, -3]}


def test_d3rlpy(tmp_path):
    flat = {"observations": STATES, "actions": ACTIONS, "rewards": REWARDS, "terminals": TERMINATED * 1.0}
    check(save(tmp_path, flat | {"episode_terminals": LAST * 1.0, "discrete_action": False}, "h5"), "d3rlpy1")
    arrays = {"num_episodes": 3, "version": "2.1", "columns": ["observations", "actions", "rewards", "terminated"]}
    for number, episode in enumerate(EPISODES):
        arrays |= {f"observations_{number}": episode["states"][:-1], f"actions_{number}": episode["actions"]}
        arrays |= {f"rewards_{number}": episode["rewards"][:, None], f"terminated_{number}": ENDED[number]}
    check(save(tmp_path, arrays, "h5"), "d3rlpy2")
    tuples = {name + "_0" * name.startswith("obs"): values for name, values in arrays.items()}
    assert tj.read(save(tmp_path, tuples, "h5"))["state"][1] == {"0": [1, -1]}


def time_steps(*, lags, filler=0.0):
    def with_filler(name):
        return joined(lambda e: np.insert(e[name], 0 if lags else len(e[name]), filler, axis=0))

    last = joined(lambda e: np.append(False, e["last"]))
    flags = {"is_first": np.roll(last, 1), "is_last": last}
    flags["is_terminal"] = joined(lambda e: np.append(False, e["terminated"]))
    values = {"action": with_filler("actions"), "reward": with_filler("rewards")}
    return {"observation": joined(lambda e: e["states"])} | values | flags


def test_ogbench(tmp_path):
    rows = time_steps(lags=False, filler=7)
    arrays = {"observations": rows["observation"], "actions": rows["action"], "terminals": rows["is_last"]}
    expected = {"shape": [(length, "truncated") for length in LENGTHS], "has_finals": True, "has_rewards": False}
    check(save(tmp_path, arrays | {"qpos": rows["observation"]}), "ogbench", **expected)
    with pytest.warns(tj.TrajframeWarning, match="differ in length.*generic"):
        tj.as_steps(arrays)
    assert len(tj.as_steps(arrays, layout="generic")) == 13
    compact = {"terminals": rows["is_last"] | np.roll(rows["is_last"], -1), "valids": ~rows["is_last"]}
    check(arrays | compact, "ogbench", **expected)
    loaded = {"observations": STATES, "actions": ACTIONS, "next_observations": NEXT, "terminals": LAST}
    twice = {name: np.concatenate([values[:3]] * 2) for name, values in loaded.items()}
    assert tj.as_steps(twice)["truncated"].to_list() == twice["terminals"].tolist()


@pytest.mark.parametrize("suffix", ["npz", "parquet", "jsonl"])
@pytest.mark.parametrize("layout", ["rlds", "dreamer"])
def test_rlds_and_dreamer_are_told_apart_by_their_fillers(tmp_path, layout, suffix):
    check(save(tmp_path, time_steps(lags=layout == "dreamer"), suffix), layout, has_finals=True)


@pytest.mark.parametrize("layout", ["rlds", "dreamer"])
def test_where_the_fillers_do_not_tell_the_caller_must(layout):
    rows = time_steps(lags=layout == "dreamer", filler=9)
    with pytest.raises(tj.TrajframeError, match=r"is_last.*layout='rlds'.*layout='dreamer'.*layout='generic'"):
        tj.as_steps(rows)
    with pytest.warns(tj.TrajframeWarning, match="reward is not 0 on 3 rows"):
        assert tj.as_steps(rows, layout=layout)["reward"].to_list() == REWARDS.tolist()
    every_row = tj.as_steps(rows, layout="generic", columns={"done": "is_last"})
    assert shape_of(every_row) == [(length + 1, ending) for length, ending in SHAPE]


def test_rlds_without_terminals_or_steps():
    rows = {name: np.concatenate([values[:1], values]) for name, values in time_steps(lags=False).items()}
    rows["is_last"][0], rows["reward"][0] = True, 0
    del rows["is_terminal"]
    assert shape_of(tj.as_steps(rows, layout="rlds")) == [(length, "truncated") for length in LENGTHS]


def test_dreamer_with_a_file_for_each_episode(tmp_path):
    rows = time_steps(lags=True)
    rows["vector"] = rows.pop("observation")
    for number, own in enumerate(np.split(np.arange(13), [4, 10])):
        np.savez(tmp_path / f"{number}.npz", **{name: values[own] for name, values in rows.items()})
    check(tmp_path, "dreamer", has_finals=True)


def test_dreamer_whose_actions_stand_with_their_states():
    rows = time_steps(lags=True) | {"action": time_steps(lags=False)["action"]}
    check(rows, "dreamer", has_finals=True)


def tensordict():
    flags = {"done": LAST, "terminated": TERMINATED, "truncated": LAST & ~TERMINATED}
    after = {f"next/{name}": values[:, None] for name, values in (flags | {"reward": REWARDS}).items()}
    before = {name: np.zeros((10, 1), bool) for name in flags}
    return {"observation": STATES, "action": ACTIONS, "next/observation": NEXT} | before | after


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("form", ["flat", "padded", "one lane"])
def test_torchrl(tmp_path, form, has_ids):
    arrays = tensordict() | ({"collector/traj_ids": IDS, "step_count": STEPS[:, None]} if has_ids else {})
    if form == "padded":
        arrays = {name: padded(values) for name, values in arrays.items()} | {"collector/mask": VALID}
    elif form == "one lane":
        arrays = {name: values[None] for name, values in arrays.items()}
    assert "source_done" not in check(save(tmp_path, arrays, "h5"), "torchrl", has_finals=True).columns


def test_a_memory_mapped_torchrl_buffer_is_read_as_far_as_it_is_filled(tmp_path):
    metas = {}
    for name, values in tensordict().items():
        file, values = tmp_path / f"{name}.memmap", np.concatenate([values, values * values.dtype.type(0)])
        file.parent.mkdir(exist_ok=True)
        values.tofile(file)
        metas.setdefault(file.parent, {})[file.stem] = {"shape": values.shape, "dtype": f"torch.{values.dtype}"}
    for folder, meta in metas.items():
        (folder / "meta.json").write_text(json.dumps(meta))
    (tmp_path / "storage_metadata.json").write_text('{"len": 10}')
    check(tmp_path, "torchrl", has_finals=True)


BATCH = {"obs": padded(STATES), "action": padded(ACTIONS), "reward": padded(REWARDS)}
FLAGS = {"terminated": padded(TERMINATED), "truncated": padded(LAST & ~TERMINATED)}


@pytest.mark.parametrize(
    "mask", [{"mask": VALID}, {"masks": VALID[..., None] * 1.0}, {"is_pad": ~VALID}, {"lengths": np.array(LENGTHS)}]
)
def test_padded_batches(tmp_path, mask):
    check(save(tmp_path, BATCH | FLAGS | mask), "padded")


def test_padded_on_the_left_with_a_mask_of_any_name_and_one_flag_for_each_sequence():
    left = {name: np.array([*map(np.roll, values, 5 - np.array(LENGTHS), [0] * 3)]) for name, values in BATCH.items()}
    flags = {"terminated": np.array(ENDED), "truncated": ~np.array(ENDED)}
    check(left | flags | {"real": VALID[:, ::-1]}, "padded", columns={"valid": "real"})


def test_padded_with_one_more_state():
    states = np.array([np.pad(e["states"], ((0, 6 - len(e["states"])), (0, 0))) for e in EPISODES])
    check(BATCH | FLAGS | {"obs": states, "mask": VALID}, "padded", has_finals=True)


@pytest.mark.parametrize("flags", [FLAGS, {name: values.cumsum(axis=1) for name, values in FLAGS.items()}])
def test_padding_without_a_mask_is_not_taken_for_a_buffer(flags):
    with pytest.raises(tj.TrajframeError, match=r"layout='padded'.*layout='time_major'"):
        tj.as_steps(BATCH | flags)
    assert tj.as_steps(BATCH | flags, layout="padded")["reward"].to_list() == REWARDS.tolist()


def test_a_time_major_buffer_with_a_mask_stays_one():
    arrays = {name: values.swapaxes(0, 1) for name, values in (BATCH | FLAGS | {"mask": VALID}).items()}
    with pytest.warns(tj.TrajframeWarning, match='mask seems to mark 5 rows as padding.*"valid": "mask"'):
        tj.as_steps(arrays, autoreset="same_step")
    steps = tj.as_steps(arrays, columns={"valid": "mask"}, autoreset="same_step")
    assert sorted(steps["reward"]) == REWARDS.tolist() and sorted(shape_of(steps)) == sorted(SHAPE)


def test_demonstrations_of_one_length_are_not_taken_for_steps():
    demos = {"obs": np.arange(30.0).reshape(3, 5, 2), "actions": np.ones((3, 5), int)}
    with pytest.raises(tj.TrajframeError, match="as if it held an episode") as caught:
        tj.as_steps(demos)
    assert "layout='episodes'" in str(caught.value)
    for options in ({"layout": "episodes"}, {"layout": "padded"}, {"time_limit": 5}):
        assert tj.as_steps(demos, **options)["state"].to_list() == demos["obs"].reshape(15, 2).tolist()


@pytest.mark.parametrize("has_rewards", [False, True])
@pytest.mark.parametrize("kind", ["list", "jsonl", "parquet"])
def test_a_record_for_each_episode(tmp_path, kind, has_rewards):
    names = ("states", "actions", "rewards")[: 2 + has_rewards]
    records = [
        {name: episode[name].tolist() for name in names} | {"terminated": ended, "truncated": not ended}
        for episode, ended in zip(EPISODES, ENDED, strict=True)
    ]
    table, options = pl.DataFrame(records), {"layout": "episodes"} if kind == "parquet" else {}
    (table.write_parquet if kind == "parquet" else table.write_ndjson)(tmp_path / f"a.{kind}")
    source = records if kind == "list" else tmp_path / f"a.{kind}"
    steps = (tj.as_steps if kind == "list" else tj.read)(source, **options)
    assert shape_of(steps.with_columns(reward=0)) == SHAPE and steps["state"].to_list() == STATES.tolist()
    assert steps["final_state"].drop_nulls().to_list() == NEXT[LAST].tolist()
    assert steps.equals((tj.as_steps if kind == "list" else tj.read)(source, layout="episodes"))


def test_episodes_without_rewards_are_episodes_and_steps_are_steps():
    episode = {"obs": np.zeros((50, 4)), "actions": np.zeros(50), "terminated": True}
    assert len(tj.as_steps([episode, episode])) == 100
    steps = [{"obs": np.zeros(2), "actions": np.ones(2) / 2, "terminated": step == 3} for step in range(4)]
    assert tj.as_steps(steps)["step"].to_list() == [0, 1, 2, 3]
    doubtful = [step | {"obs": np.zeros((2, 3))} for step in steps]
    with pytest.raises(tj.TrajframeError, match="may be an episode of 2 steps"):
        tj.as_steps(doubtful)
    assert [len(tj.as_steps(doubtful, layout=layout)) for layout in ("generic", "episodes")] == [4, 8]


def write_rllib(folder, pieces):
    table = pl.DataFrame({"eps_id": [f"e{number}" for number in IDS], "obs": STATES, "new_obs": NEXT})
    table = table.with_columns(actions=ACTIONS, rewards=REWARDS, terminateds=TERMINATED, truncateds=LAST & ~TERMINATED)
    for number, rows in enumerate(pieces, 1):
        (folder / f"run-000001-{number:05}").mkdir(parents=True)
        table[rows].write_parquet(folder / f"run-000001-{number:05}/0.parquet")
    return folder


def test_rllib_episodes_cross_the_folders_of_its_writes(tmp_path):
    steps = check(write_rllib(tmp_path / "cart", [slice(2), slice(2, 6), slice(6, 10)]), "rllib", has_finals=True)
    assert steps["run"].unique().to_list() == ["cart"]


def test_rllib_writes_that_repeat_rows_or_hold_msgpack_are_refused(tmp_path):
    with pytest.raises(tj.TrajframeError, match="output_max_rows_per_file"):
        tj.read(write_rllib(tmp_path / "cart", [slice(4), slice(10)]))
    pl.DataFrame({"item": [b"\x81\xa3id_\xa1a"]}).write_parquet(tmp_path / "0.parquet")
    with pytest.raises(tj.TrajframeError, match="output_write_episodes=False"):
        tj.read(tmp_path / "0.parquet")


def test_training_summaries_are_called_that(tmp_path):
    (tmp_path / "progress.csv").write_text("time/total_timesteps,rollout/ep_rew_mean\n100,9.5\n200,20\n")
    (tmp_path / "tune.csv").write_text("episode_reward_mean,done,training_iteration\n9.5,False,1\n")
    np.savez(tmp_path / "evaluations.npz", timesteps=[1, 2], results=np.ones((2, 5)), ep_lengths=np.ones((2, 5)))
    for source in (*tmp_path.iterdir(), tmp_path):
        with pytest.raises(tj.TrajframeError, match="is a training summary"):
            tj.read(source)


def test_layouts_are_listed_and_named(tmp_path, cli):
    listing = cli("convert", "--list-layouts").stdout
    assert [line for line in listing.splitlines() if line[0] != " "] == sorted(NAMES)
    file = save(tmp_path, time_steps(lags=False, filler=9))
    assert "--layout rlds" in cli("describe", file, status=2).stderr
    assert "10 steps in 3 episodes" in cli("convert", file, "--layout", "rlds", "--out", "runs").stdout
    assert "Choose --layout from" in cli("describe", file, "--layout", "rdls", status=2).stderr


@pytest.mark.parametrize("layout", sorted(set(NAMES) - {"generic", "episodes"}))
def test_a_layout_that_does_not_fit_says_what_it_needs(layout):
    for table in ({"reward": [1, 2], "done": [0, 1]}, pl.DataFrame({"reward": [1, 2], "done": [0, 1]})):
        with pytest.raises(tj.TrajframeError, match=f"not in the {layout} layout"):
            tj.as_steps(table, layout=layout)


def test_sequences_sorted_by_length_show_their_time_axis_by_their_flags():
    order = np.argsort(LENGTHS)[::-1]
    across = {name: values[order] for name, values in (BATCH | FLAGS | {"mask": VALID}).items()}
    assert shape_of(tj.as_steps(across)) == [SHAPE[number] for number in order]
    stairs = np.tri(3, dtype=bool)[::-1].repeat([1, 1, 2], axis=1)
    down = {"reward": stairs * 1.0, "terminated": stairs & ~np.vstack([stairs[1:], [False] * 4]), "mask": stairs}
    steps = tj.as_steps(down, columns={"valid": "mask"}, autoreset="same_step")
    assert sorted(length for length, _ in shape_of(steps)) == [1, 1, 2, 3]


def test_images_whose_channels_match_the_action_are_steps():
    images, actions = np.zeros((6, 3, 4, 4)), np.full((6, 3), 0.5)
    assert len(tj.as_steps({"obs": images, "action": actions}, time_limit=6)) == 6
    records = [{"obs": images[row], "action": actions[row], "done": row == 5} for row in range(6)]
    assert len(tj.as_steps(records)) == 6


def test_rlds_episodes_with_their_steps_nested():
    rows = pl.DataFrame(time_steps(lags=False))
    episodes = [{"steps": part.to_dicts()} for part in (rows[:4], rows[4:10], rows[10:])]
    check(episodes, "rlds", has_finals=True)


def test_a_table_of_nothing_but_fillers_is_refused():
    with pytest.raises(tj.TrajframeError, match="only padding"):
        tj.as_steps({"reward": [1], "done": [1], "ok": [0]}, columns={"valid": "ok"})
    with pytest.raises(tj.TrajframeError, match="holds no steps"):
        tj.as_steps({"reward": [0], "is_first": [1], "is_last": [1]}, layout="rlds")
