from functools import reduce
from operator import getitem

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run
from trajframe.store import splice, thrift
from trajframe.store.info import Footer
from trajframe.store.nullable_arrays import writable
from trajframe.store.parts import open_part, read_part
from trajframe.store.splice import copy_part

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
def test_every_reader_sees_what_a_rewrite_would_give(tmp_path, monkeypatch, options):
    source, path = tmp_path / "source.parquet", tmp_path / "spliced.parquet"
    pq.write_table(writable(STEPS.to_arrow()), source, **options)
    monkeypatch.delattr(splice, "write_part")
    copy_part(source, path, FOOTER, COLUMNS.to_arrow(), drop=["logprob"])
    expected = STEPS.with_columns(COLUMNS).drop("logprob")
    assert_frame_equal(pl.read_parquet(path), expected)
    assert_frame_equal(pl.DataFrame(read_part(path)), expected)
    assert_frame_equal(pl.scan_parquet(path).filter(episode=1).collect(), expected.filter(episode=1))
    pq.write_table(writable(expected.to_arrow()), source)
    assert duckdb.read_parquet(str(path)).fetchall() == duckdb.read_parquet(str(source)).fetchall()
    assert open_part(path).footer == FOOTER


def test_a_description_survives_a_round_trip(tmp_path):
    pq.write_table(writable(STEPS.to_arrow()), tmp_path / "file", row_group_size=50)
    data = (tmp_path / "file").read_bytes()
    description = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    assert thrift.encode(thrift.Reader(description).struct()) == description


def test_damage_is_not_copied(tmp_path):
    source = tmp_path / "source.parquet"
    pq.write_table(writable(STEPS.to_arrow()), source, write_page_checksum=True)
    data, start = bytearray(source.read_bytes()), pq.read_metadata(source).row_group(0).column(3).data_page_offset
    data[start + 500] ^= 1
    source.write_bytes(data)
    with pytest.raises(tj.TrajframeError, match=r"source\.parquet: it is damaged"):
        copy_part(source, tmp_path / "spliced.parquet", FOOTER, COLUMNS.to_arrow())
    assert list(tmp_path.iterdir()) == [source]


def description(path):
    """The bytes before a file's description, and its fields."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:start], thrift.Reader(data[start:-8]).struct()


def copied_plainly(source, monkeypatch):
    """Whether the file was decoded and written again. Either way, the copy has the right rows."""
    rewritten, write_part, rows = [], splice.write_part, read_part(source)
    monkeypatch.setattr(splice, "write_part", lambda *arguments: rewritten.append(write_part(*arguments)))
    added, path = pa.array(np.arange(len(rows))), source.with_name("copy.parquet")
    copy_part(source, path, FOOTER, pa.table({"added": added}))
    assert_frame_equal(pl.read_parquet(path), pl.DataFrame(rows.append_column("added", added)))
    assert sorted(source.parent.iterdir()) == [path, source]
    return bool(rewritten)


def test_our_own_files_are_spliced(tmp_path, monkeypatch):
    assert not copied_plainly(tj.write(STEPS, tmp_path) / "part-000000.parquet", monkeypatch)


@pytest.mark.parametrize("table", [STEPS[:0].to_arrow(), pa.table({"time": pa.array([0], pa.timestamp("ns"))})])
def test_empty_files_and_other_layouts_are_rewritten(tmp_path, monkeypatch, table):
    pq.write_table(table, tmp_path / "source", use_deprecated_int96_timestamps=True)
    assert copied_plainly(tmp_path / "source", monkeypatch)


@pytest.mark.parametrize("route", [[], [4, 0], [4, 0, 1, 2], [4, 0, 1, 2, 3], [4, 0, 1, 2, 3, 12]])
def test_a_file_with_an_unknown_field_is_rewritten(tmp_path, monkeypatch, route):
    source = tmp_path / "source"
    pq.write_table(writable(STEPS.to_arrow()), source)
    pages, fields = description(source)
    struct = reduce(getitem, route, fields)
    struct[40], struct.kinds[40] = 1234, 6
    encoded = thrift.encode(fields)
    source.write_bytes(pages + encoded + len(encoded).to_bytes(4, "little") + b"PAR1")
    assert copied_plainly(source, monkeypatch)


def test_a_splice_that_does_not_read_back_is_not_published(tmp_path, monkeypatch):
    pq.write_table(writable(STEPS.to_arrow()), tmp_path / "source")
    move = splice._move

    def misplace(chunk, stream, file):
        move(chunk, stream, file)
        chunk[3][9] += 1

    monkeypatch.setattr(splice, "_move", misplace)
    assert copied_plainly(tmp_path / "source", monkeypatch)
