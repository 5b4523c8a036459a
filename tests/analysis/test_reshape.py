import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.analysis.tables import counting

IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 2, 3, 2)


def test_to_numpy_gives_each_column_of_a_real_run_its_shape_and_dtype():
    steps = tj.collect("CartPole-v1", n_episodes=3)
    arrays, rows = tj.to_numpy(steps.lazy()), steps.height
    assert list(arrays) == steps.columns
    assert {name: (array.shape, array.dtype.str[1:]) for name, array in arrays.items()} | {"run": 0} == {
        **dict.fromkeys(["state", "final_state"], ((rows, 4), "f4")),
        **dict.fromkeys(["episode", "action", "global_step"], ((rows,), "i8")),
        **dict.fromkeys(["step", "iteration"], ((rows,), "i4")),
        **dict.fromkeys(["done", "terminated", "truncated"], ((rows,), "b1")),
        **dict.fromkeys(["logprob", "value", "final_value"], ((rows,), "f4")),
        **{"reward": ((rows,), "f8"), "env": ((rows,), "U11"), "run": 0},
    }
    assert arrays["run"].tolist() == steps["run"].to_list()
    assert arrays["state"].tolist() == steps["state"].to_list()
    assert arrays["final_state"][arrays["done"]].tolist() == steps["final_state"].drop_nulls().to_list()
    assert np.isnan(arrays["final_state"][~arrays["done"]]).all()


def test_changing_the_arrays_leaves_the_table_alone():
    steps = counting([3])
    for array in tj.to_numpy(steps).values():
        array[:] = array[-1]
    assert_frame_equal(steps, counting([3]))


def test_a_final_image_regains_its_shape_and_keeps_its_dtype():
    final = pl.Series([None, IMAGES[0].ravel().tolist()], dtype=pl.List(pl.UInt8))
    steps = pl.DataFrame({"state": IMAGES, "final_state": final}).select(
        state=pl.struct(camera="state"), final_state=pl.struct(camera="final_state")
    )
    arrays = tj.to_numpy(steps)
    assert_array_equal(arrays["state"]["camera"], IMAGES, strict=True)
    assert_array_equal(arrays["final_state"]["camera"].data[1], IMAGES[0], strict=True)
    assert arrays["final_state"]["camera"].mask[0].all()
    assert tj.to_numpy(steps.head(1))["final_state"]["camera"].shape == (1, 2, 3, 2)
    assert tj.to_numpy(steps.clear())["state"]["camera"].shape == (0, 2, 3, 2)


def test_a_slice_of_nested_columns_with_nulls_keeps_its_own_rows():
    pairs = pl.Series([[1, 2], None, [3, None], [4, 5], None], dtype=pl.Array(pl.Int64, 2))
    arrays = tj.to_numpy(pl.DataFrame({"pair": pairs}).with_columns(state=pl.struct("pair"))[2:])
    assert arrays["pair"].tolist() == arrays["state"]["pair"].tolist() == [[3, None], [4, 5], [None, None]]


def test_no_column_becomes_objects():
    table = pl.DataFrame(
        {"flag": [True, None], "word": ["é", None], "nothing": [None, None], "big": [2**60 + 1, None]}
    ).with_columns(kind=pl.col("word").cast(pl.Categorical), flags=pl.Series([[True, False], [False, True]]))
    arrays = tj.to_numpy(table)
    assert [array.dtype.kind for array in arrays.values()] == list("bUfiUb")
    assert (arrays["big"].tolist(), arrays["word"].tolist()) == ([2**60 + 1, None], ["é", None])


@pytest.mark.parametrize("values", [[[1], [1, 2]], [b"a", b"b"]])
def test_what_no_array_can_hold_is_refused_by_name(values):
    with pytest.raises(tj.TrajframeError, match="odd holds"):
        tj.to_numpy(pl.DataFrame({"odd": values}))


def test_unnest_state_puts_a_column_for_each_entry_in_the_states_place():
    steps = counting([2]).select("step", "state", "reward")
    assert tj.unnest_state(steps).to_dict(as_series=False) == {
        "step": [0, 1],
        "state_0": [0, 1],
        "state_1": [0, -1],
        "reward": [1, 1],
    }
    assert tj.unnest_state(steps.lazy(), ["x", "y"]).collect().columns == ["step", "x", "y", "reward"]
    assert_frame_equal(tj.unnest_state(steps.cast({"state": pl.List(pl.Float32)})), tj.unnest_state(steps))


def test_unnest_state_names_the_entries_of_dicts_and_matrices():
    steps = pl.DataFrame({"camera": IMAGES, "cell": [4, 5]}).select(state=pl.struct(pl.all()))
    flat = tj.unnest_state(steps)
    assert flat.width == 13
    assert flat["state_camera_1_2_0"].to_list() == IMAGES[:, 1, 2, 0].tolist()
    assert flat["state_cell"].to_list() == [4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"names": ["x"]}, "2 entries"), ({"names": ["x", "reward"]}, "two columns"), ({"column": "obs"}, "'obs'")],
)
def test_unnest_state_refuses_names_that_do_not_fit(options, message):
    with pytest.raises(tj.TrajframeError, match=message):
        tj.unnest_state(counting([2]), **options)
