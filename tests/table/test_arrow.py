import polars as pl
import pytest

from trajframe.table import arrow


@pytest.mark.parametrize("in_struct", [False, True])
def test_a_slice_of_arrays_with_nulls_keeps_its_own_rows(in_struct):
    column = pl.Series("a", [[1, 2], None, [3, 4], None, [5, 6]], pl.Array(pl.Int64, 2))[2:]
    column = column.to_frame().to_struct("b") if in_struct else column
    assert arrow.from_polars(column).to_pylist() == column.to_list()
    assert arrow.from_polars(column.to_frame()).to_pylist() == column.to_frame().to_dicts()
