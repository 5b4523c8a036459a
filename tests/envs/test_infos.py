import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import trajframe as tj
from tests.toy_envs import Counter
from trajframe.envs.infos import InfoColumns, info_columns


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
