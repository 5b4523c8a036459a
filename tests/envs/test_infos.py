import gymnasium as gym
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trajframe as tj
from tests.toy_envs import Counter
from trajframe.envs.infos import InfoColumns, info_columns
from trajframe.store.files import part_name
from trajframe.table import arrow
from trajframe.table.assembler import Assembler


def stored(*rounds):
    """One key's values, given a round at a time and joined as the assembler joins them."""
    infos = InfoColumns(["k"])
    tables = [pa.table(infos.columns([infos.pick({"k": value}) for value in values])) for values in rounds]
    return pl.DataFrame(pa.concat_tables(tables, promote_options="permissive"))["k"]


@pytest.mark.parametrize(
    ("rounds", "dtype"),
    [
        ([[2**53 + 1, -(2**63)], [np.int8(3), None, np.uint64(7)]], pl.Int64),
        ([[5, 2**64 - 1], [2**63 + 1]], pl.UInt64),
        ([[[2**60 + 1, 2]], [[3, 4]]], pl.Array(pl.Int64, 2)),
        ([[0, 1], [0.5], [2]], pl.Float64),
        ([[0.5, 1]], pl.Float64),
        ([[True, False]], pl.Boolean),
    ],
    ids=str,
)
def test_numbers_stay_exact(rounds, dtype):
    column = stored(*rounds)
    assert (column.dtype, column.to_list()) == (dtype, [value for values in rounds for value in values])


@pytest.mark.parametrize(("first", "second"), [(2**53 + 1, 0.5), (0.5, 2**53 + 1), (-1, 2**63), (1, "a"), (True, 2)])
def test_a_value_that_its_column_would_round_is_null_with_a_warning(first, second):
    with pytest.warns(tj.TrajframeWarning, match="changed its shape or type"):
        assert stored([first], [second]).to_list() == [first, None]


def test_columns_that_would_share_a_name_are_told_apart():
    of_step, of_state = info_columns(["a", "lane"], ["a", "b", "lane"], taken=["lane"])
    assert (of_step.names, of_state.names) == (("a", "info_lane"), ("state_a", "b", "state_lane"))
    with pytest.raises(tj.TrajframeError, match="'reward' is the name of a standard column"):
        info_columns([], ["reward"])


def test_a_key_that_is_whole_in_one_run_and_not_in_another_is_read_from_both(tmp_path):
    class Costly(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"cost": self.pause, "pair": [self.pause] * 2}

    for name, cost in {"a": 0, "b": 1e-9}.items():
        options = {"info": ["cost", "pair"], "max_episode_steps": 1, "name": name}
        tj.collect(lambda cost=cost: Costly(pause=cost), n_episodes=1, out=tmp_path, **options)
    assert tj.read(tmp_path).select("cost", "pair").rows() == [(0, [0, 0]), (1e-9, [1e-9, 1e-9])]


@pytest.mark.parametrize(
    ("dtypes", "shape", "expected"),
    [
        (["uint8", "uint8"], (32, 32, 3), pl.UInt8),
        (["float32"], (1024,), pl.Float32),
        (["float16"], (1024,), pl.Float32),
        (["bool"], (1024,), pl.Boolean),
        (["uint8", "int8", "uint8"], (32, 32), pl.Int64),
        (["uint8", "float32"], (32, 32), pl.Float64),
        (["float32", "float64"], (32, 32), pl.Float64),
        (["uint8"], (1023,), pl.Int64),
        (["float32"], (3,), pl.Float64),
    ],
    ids=str,
)
def test_only_a_large_array_keeps_its_dtype_and_only_until_another_comes(dtypes, shape, expected):
    values = [np.full(shape, 200.1).astype(np.float64 if "float" in x else np.int64).astype(x) for x in dtypes]
    column = stored(*([value, None] for value in values))
    assert column.dtype == pl.Array(expected, shape)
    np.testing.assert_array_equal(column.drop_nulls().to_numpy(), values)


class Filmed(gym.Wrapper):
    """Each info has a frame of 64 kB."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        return *self.env.step(action)[:4], {"frame": np.full((256, 256), 7, np.uint8)}


@pytest.mark.parametrize("way", ["collect", "info", "annotation"])
def test_frames_travel_in_batches_of_bounded_size(way, tmp_path, monkeypatch):
    sizes, add = [], Assembler.add
    monkeypatch.setattr(Assembler, "add", lambda self, rows, *x: (sizes.append(rows.nbytes), add(self, rows, *x)))
    monkeypatch.setattr("trajframe.rollout.driver.BLOCK_ROUND_BYTES", 2**21)
    if way == "collect":
        tj.collect(Filmed, n_steps=150, lanes=1, info=["frame"], out=tmp_path)
    else:
        with tj.Recorder(Filmed(), tmp_path, info=["frame"] * (way == "info")) as env:
            for _ in range(30):
                env.reset()
                for _ in range(5):
                    info = env.step(0)[4]
                    env.annotate_last(**info if way == "annotation" else {})
    assert max(sizes) < 3 * 2**20 and sum(sizes) > 9 * 2**20
    assert tj.scan(tmp_path).collect_schema()["frame"] == pl.Array(pl.UInt8, (256, 256))


@pytest.mark.filterwarnings("error::trajframe.TrajframeWarning")
@pytest.mark.parametrize("target", ["steps.csv", "steps.npz", "steps-v0", "copy"])
def test_a_column_that_widened_between_files_is_read_and_exported(target, tmp_path):
    if target == "steps-v0":
        pytest.importorskip("minari")
    tj.collect("CartPole-v1", n_episodes=2, max_episode_steps=2, out=tmp_path / "runs", name="a")
    (part,) = (tmp_path / "runs" / "a").iterdir()
    table, values = pq.read_table(part), [(1, np.uint8(2)), (0.5, np.int64(-300))]
    part.unlink()
    for episode, (bonus, pixel) in enumerate(values):
        rows = table.slice(2 * episode, 2).append_column("bonus", pa.array([bonus] * 2))
        pq.write_table(
            rows.append_column("frame", arrow.from_numpy(np.full((2, 3), pixel))), part.with_name(part_name(episode))
        )
    to = {"steps-v0": "minari", "copy": "parquet"}.get(target)
    tj.convert(tmp_path / "runs", tmp_path / target, **({"to": to} if to else {}))
    for source in ("runs", target):
        steps = tj.read(tmp_path / source)
        assert steps["bonus"].to_list() == [1, 1, 0.5, 0.5]
        assert steps["frame"].to_list() == [[2] * 3] * 2 + [[-300] * 3] * 2
