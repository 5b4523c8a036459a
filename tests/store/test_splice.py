import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run
from trajframe.store import thrift
from trajframe.store.info import Footer
from trajframe.store.parts import open_part, read_part
from trajframe.store.splice import can_splice, splice

FOOTER = Footer(tj.RunInfo(run="a"), "finished")
STEPS = random_run([700, 300]).with_columns(
    nested=pl.struct("run", image=pl.Series(np.arange(6000, dtype=np.uint8).reshape(1000, 2, 3))),
    **{"with.a dot": pl.col("step").cast(pl.String), "unknown": None},
)
COLUMNS = STEPS.select(value=pl.col("reward") + 1, several=pl.concat_arr("reward", -pl.col("reward")))


@pytest.mark.parametrize(
    "options",
    [{}, {"row_group_size": 60}, {"write_page_index": True, "data_page_size": 200, "write_page_checksum": True}],
)
def test_every_reader_sees_what_a_rewrite_would_give(tmp_path, options):
    source, path = tmp_path / "source.parquet", tmp_path / "spliced.parquet"
    pq.write_table(STEPS.to_arrow(), source, **options)
    assert can_splice(source)
    splice(source, COLUMNS.to_arrow(), path, FOOTER)
    expected = STEPS.with_columns(COLUMNS)
    assert_frame_equal(pl.read_parquet(path), expected)
    assert_frame_equal(pl.DataFrame(read_part(path)), expected)
    assert_frame_equal(pl.scan_parquet(path).filter(episode=1).collect(), expected.filter(episode=1))
    pq.write_table(expected.to_arrow(), source)
    assert duckdb.read_parquet(str(path)).fetchall() == duckdb.read_parquet(str(source)).fetchall()
    assert open_part(path).footer == FOOTER


def test_a_description_survives_a_round_trip(tmp_path):
    pq.write_table(STEPS.to_arrow(), tmp_path / "file", row_group_size=50)
    data = (tmp_path / "file").read_bytes()
    description = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    assert thrift.encode(thrift.Reader(description).struct()) == description


def test_damage_is_not_copied(tmp_path):
    source = tmp_path / "source.parquet"
    pq.write_table(STEPS.to_arrow(), source, write_page_checksum=True)
    data, start = bytearray(source.read_bytes()), pq.read_metadata(source).row_group(0).column(3).data_page_offset
    data[start + 500] ^= 1
    source.write_bytes(data)
    with pytest.raises(tj.TrajframeError, match=r"source\.parquet: it is damaged"):
        splice(source, COLUMNS.to_arrow(), tmp_path / "spliced.parquet", FOOTER)
    assert list(tmp_path.iterdir()) == [source]


def test_empty_files_and_other_layouts_are_left_to_a_rewrite(tmp_path):
    pq.write_table(STEPS[:0].to_arrow(), tmp_path / "empty")
    times = pa.table({"time": pa.array([0], pa.timestamp("ns"))})
    pq.write_table(times, tmp_path / "old", use_deprecated_int96_timestamps=True)
    assert not can_splice(tmp_path / "empty")
    assert not can_splice(tmp_path / "old")
