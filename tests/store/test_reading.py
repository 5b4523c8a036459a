import pickle
import warnings
from contextlib import suppress

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.estimators.reference import random_run
from trajframe.analysis.check import linter
from trajframe.store import reading, writer
from trajframe.store.files import DamagedFile
from trajframe.store.nullable_arrays import writable
from trajframe.store.parts import open_part
from trajframe.store.runs import stored_runs


@pytest.fixture
def file(tmp_path):
    """Its bytes are the same each time, so that a test that flips some of them can be repeated."""
    info = tj.RunInfo(run_id="0" * 32, versions={})
    return tj.write(random_run([30, 20, 10]), tmp_path / "runs", info=info) / "part-000000.parquet"


def flip(path, place, bit=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)


def damage(path, column):
    chunk = next(chunk for chunk in open_part(path).chunks if chunk.column == column)
    flip(path, chunk.start + chunk.size - 9)


@pytest.mark.parametrize(
    "verb",
    [
        lambda source, out: tj.read(source),
        lambda source, out: tj.describe(source),
        lambda source, out: tj.compare(source),
        lambda source, out: tj.convert(source, out),
        lambda source, out: tj.convert(source, out / "steps.csv"),
        lambda source, out: tj.recompute(source, out, gamma=0.9),
        lambda source, out: tj.plot.return_distribution(source),
    ],
)
def test_every_verb_names_a_file_with_a_flipped_bit(file, tmp_path, verb):
    damage(file, "reward")
    with pytest.raises(DamagedFile, match="checksum") as caught:
        verb(file.parent, tmp_path / "out")
    assert pickle.loads(pickle.dumps(caught.value)).path == file


def test_only_the_columns_that_are_read_are_verified(file):
    expected = tj.describe(file)
    damage(file, "state")
    assert_frame_equal(tj.describe(file), expected)
    with pytest.raises(DamagedFile):
        tj.read(file)


def test_a_flipped_bit_anywhere_is_refused_or_harmless(file):
    sound, expected, rng = file.read_bytes(), tj.read(file), np.random.default_rng(0)
    names = [sound.rindex(text) + 3 for text in (b"parquet-cpp", b"ARROW:schema", b"trajframe\x18", b"global_step")]
    places = [*rng.integers(len(sound), size=150), sound.index(b"logprob")]
    for place, bit in [*((place, 7) for place in names), *((place, rng.integers(8)) for place in places)]:
        file.write_bytes(sound)
        flip(file, place, bit)
        with suppress(tj.TrajframeError):
            assert_frame_equal(tj.read(file), expected)


@pytest.mark.parametrize(
    "query",
    [
        lambda steps: steps,
        lambda steps: steps.select(pl.len()),
        lambda steps: steps.head(0),
        lambda steps: steps.slice(45, 100).select("reward", "step"),
        lambda steps: steps.tail(3),
        lambda steps: steps.filter(pl.col("step") > 7).select("reward").head(70),
        lambda steps: steps.head(70).filter(pl.col("step") > 7).select("reward"),
        lambda steps: steps.with_row_index().filter("done").select("index"),
        lambda steps: steps.join(steps.group_by("episode").agg(total=pl.sum("step")), "episode").sort(
            "episode", "step"
        ),
    ],
)
def test_a_verified_scan_answers_as_polars_does(tmp_path, monkeypatch, query):
    monkeypatch.setattr(reading, "RANGE_BYTES", 2000)
    steps = tj.read(tj.write(random_run([150, 20, 90]), tmp_path / "whole"))
    for number, rows in enumerate((steps[:30], steps[:0], steps[30:])):
        pq.write_table(
            writable(rows.to_arrow()), tmp_path / f"{number}.parquet", row_group_size=50, write_page_checksum=True
        )
    parts = stored_runs(tmp_path / "*.parquet")[0].parts
    assert len(reading.row_ranges(parts[-1])) > 3
    assert_frame_equal(query(reading.scan_parts(parts)[0]).collect(), query(steps.lazy()).collect())


def test_looking_at_the_first_rows_does_not_vouch_for_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 5000)
    path = tj.write(random_run([300]), tmp_path) / "part-000000.parquet"
    last = [chunk for chunk in open_part(path).chunks if chunk.column == "reward"][-1]
    flip(path, last.start + last.size - 1)
    (scan,) = reading.scan_parts([open_part(path)])
    assert len(scan.head(1).collect()) == 1
    with pytest.raises(DamagedFile):
        scan.collect()


def test_an_altered_discount_in_the_footer_is_refused(tmp_path):
    path = tj.write(random_run([3]), tmp_path, info=tj.RunInfo(gamma=0.99)) / "part-000000.parquet"
    path.write_bytes(path.read_bytes().replace(b'"gamma": 0.99', b'"gamma": 0.98'))
    with pytest.raises(DamagedFile, match="copies of its footer"):
        tj.runs(path)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Small runs around a large one. The last has a column that the others lack."""
    monkeypatch.setattr(reading, "_FILES_AT_ONCE", 3)
    monkeypatch.setattr(reading, "_SMALL_BYTES", 20_000)
    for place, lengths in enumerate([[3, 4], [5], [2, 2], [6], [400], [1, 7], [3], [4, 1]]):
        steps = random_run(lengths)
        extra = {"extra": 1.5} if place == 7 else {}
        info = tj.RunInfo(run_id=str(place) * 32, versions={})
        tj.write(steps.with_columns(**extra), tmp_path / "sweep", name=f"r{place}", info=info)
    return sorted((tmp_path / "sweep").iterdir())


def test_many_runs_are_read_and_described_as_each_is_alone(sweep):
    alone = pl.concat([pl.read_parquet(run / "*.parquet") for run in sweep], how="diagonal")
    (_, alike), _ = reading.scan_runs(stored_runs(sweep))
    assert_frame_equal(tj.read(sweep), alone)
    assert_frame_equal(tj.scan(sweep).collect(), alone)
    for rows in (0, 7, 8, 17):
        assert_frame_equal(alike.head(rows).collect(), alone.drop("extra").head(rows))
    assert_frame_equal(tj.describe(sweep), pl.concat(map(tj.describe, sweep)))


@pytest.mark.parametrize("verb", [tj.read, tj.describe])
def test_a_damaged_file_among_small_ones_is_named(sweep, verb):
    damage(file := sweep[1] / "part-000000.parquet", "reward")
    with pytest.raises(DamagedFile, match="checksum") as caught:
        verb(sweep)
    assert caught.value.path == file


def test_a_flipped_bit_in_one_of_several_small_files_is_told_of_or_harmless(sweep):
    """A flipped type looks like runs that disagree on it, which is a warning."""
    file, rng = sweep[1] / "part-000000.parquet", np.random.default_rng(0)
    sound, expected = file.read_bytes(), tj.read(sweep[:3])
    for place in [sound.index(b"logprob"), *rng.integers(sound.index(b"ARROW:schema"), size=60)]:
        file.write_bytes(sound)
        flip(file, place, rng.integers(8))
        with suppress(tj.TrajframeError, tj.TrajframeWarning), warnings.catch_warnings(action="error"):
            assert_frame_equal(tj.read(sweep[:3]), expected)


def test_check_lets_go_of_the_images_that_it_has_seen(tmp_path, monkeypatch):
    frames, step = np.zeros((200, 32, 32), np.uint8), np.arange(200)
    run = tj.write(pl.DataFrame({"state": frames, "reward": 1.0, "done": step == 199}), tmp_path)
    held, add = [], linter._RunAudit.add

    def add_and_measure(*args, **options):
        add(*args, **options)
        held.append(pa.total_allocated_bytes())

    monkeypatch.setattr(linter, "_PIECE_BYTES", 8 * frames[:20].nbytes)
    monkeypatch.setattr(linter._RunAudit, "add", add_and_measure)
    tj.check(run)
    assert len(held) > 8
    assert held[-2] - held[1] < frames.nbytes / 4
