import csv
import json
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.formats.samples import CLEAN, EXPECTED, quiet
from trajframe.formats import limits
from trajframe.formats.sources import open_runs
from trajframe.store import writer
from trajframe.table import arrow
from trajframe.table.space_json import space_to_json
from trajframe.table.spaces import stack, to_arrow

pytestmark = quiet
needs_minari = pytest.mark.skipif(find_spec("minari") is None, reason="Minari is not installed")

LEAVES = [
    spaces.Box(-np.inf, np.inf, (3,)),
    spaces.Box(-1, 1, (1,), np.float64),
    spaces.Box(0, 255, (2, 3, 1), np.uint8),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([3]),
    spaces.MultiBinary(2),
    spaces.Text(4, charset="a1=- ,'\""),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b_0", "reward"]), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)
AWKWARD = ["=1+1", "'=x", "'", "", " a ", "12", "1,5", "true", "[1]", "a\r\nb", "# c", '"', "−1", "nan", "tensor(1)"]
TEXT = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)


@st.composite
def runs(draw):
    state_space, action_space = draw(SPACES), draw(SPACES)
    lengths = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    endings = [draw(st.tuples(st.booleans(), st.booleans())) for _ in lengths]
    count, last = sum(lengths), np.cumsum(lengths) - 1

    def values(strategy, dtype):
        return pl.Series(draw(st.lists(strategy, min_size=count, max_size=count)), dtype=dtype)

    def samples(space, size, **options):
        space.seed(draw(st.integers(0, 9)))
        return to_arrow(space, stack(space, [space.sample() for _ in range(size)]), **options)

    def at_ends(index):
        return pl.Series([False] * count).scatter(last, [ending[index] for ending in endings])

    steps = pl.DataFrame(
        {
            "episode": np.repeat(np.arange(len(lengths)), lengths),
            "state": pl.Series(samples(state_space, count)),
            "action": pl.Series(samples(action_space, count)),
            "reward": values(st.floats(), pl.Float64),
            "logprob": values(st.none() | st.floats(width=32, allow_nan=False), pl.Float32),
            "terminated": at_ends(0),
            "truncated": at_ends(1),
            "final_state": pl.Series(arrow.scatter(samples(state_space, len(last), flat=True), last, count)),
            "score": values(st.integers(-(2**63), 2**63 - 1), pl.Int64),
            "label": values(st.none() | TEXT, pl.String),
        }
    )
    return steps, tj.RunInfo(observation_space=space_to_json(state_space), action_space=space_to_json(action_space))


@pytest.mark.parametrize("to", ["parquet", "csv", "npz", pytest.param("minari", marks=needs_minari)])
@settings(max_examples=30)
@given(run=runs())
def test_every_export_round_trips(tmp_path_factory, to, run):
    steps, info = run
    if to == "minari" or steps["label"].null_count() == len(steps):
        steps = steps.drop("label")
    folder = tmp_path_factory.mktemp("trip")
    stored = tj.write(steps, folder / "runs", name="trip-v0", info=info)
    out = folder / {"parquet": "again", "minari": "trip-v0"}.get(to, f"export.{to}")
    original, again = tj.read(stored), tj.read(tj.convert(stored, out, to=to))
    if to == "csv":  # text has no types, but the values are exactly the same
        assert repr(again.rows()) == repr(original.rows())
    else:
        assert_frame_equal(again, original, check_exact=True)


def test_exported_text_is_no_formula(tmp_path):
    texts = ["=cmd()", "+1+1", "-2+3", "@SUM(A1)", "\t=1"]
    tj.write(EXPECTED.with_columns(pl.Series("=note", texts)), tmp_path / "runs", name="-run")
    with tj.convert(tmp_path / "runs", tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == ["'" + text for text in texts]
    assert (rows[1]["run"], rows[1]["reward"]) == ("'-run", "-1234.5")
    assert tj.read(tmp_path / "out.csv")["=note"].to_list() == texts


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_several_runs_with_different_columns_share_an_export(tmp_path, suffix):
    tj.write(EXPECTED, tmp_path / "runs", name="a", info=tj.RunInfo(env="Mine-v0", seed=3))
    tj.write(EXPECTED.drop("note"), tmp_path / "runs", name="b")
    export = tj.convert(tmp_path / "runs", tmp_path / f"out.{suffix}")
    assert tj.convert(export, tmp_path / "again") == tmp_path / "again"
    assert_frame_equal(tj.read(tmp_path / "again"), tj.read(tmp_path / "runs"))
    assert tj.runs(tmp_path / "again").select("env", "seed").row(0) == ("Mine-v0", 3 if suffix == "npz" else None)
    if suffix == "npz":
        assert np.load(export)["reward"].tolist() == EXPECTED["reward"].to_list() * 2


def test_a_large_file_is_stored_piece_by_piece_in_whole_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(writer, "FILE_BYTES", 1)
    rows = np.arange(2000)
    pl.DataFrame({"env": rows % 2, "reward": rows, "done": rows // 2 % 10 == 9}).write_csv(tmp_path / "log.csv")
    (run,) = open_runs(tj.convert(tmp_path / "log.csv", tmp_path / "runs"))
    parts = [pl.read_parquet(part.path) for part in run.stored.parts if part.rows]
    assert len(parts) > 4 and all(tj.episodes(part)["complete"].all() for part in parts)
    assert_frame_equal(pl.concat(parts), tj.read(tmp_path / "log.csv"))


def test_a_refusal_leaves_nothing_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 10)
    monkeypatch.setattr(writer, "FILE_BYTES", 1)
    log = tmp_path / "log.csv"
    log.write_text(CLEAN.replace("0.25,true", ",true"))
    for out in ("runs", "runs/out.csv", "runs/out.npz"):
        with pytest.raises(tj.TrajframeError, match="line 6"):
            tj.convert(log, tmp_path / out)
    assert not list((tmp_path / "runs").iterdir())
    for out, options, message in [
        (log, {}, "already exists"),
        ("a.parquet", {}, "folder"),
        ("a", {"to": "xml"}, "Choose to="),
    ]:
        with pytest.raises(tj.TrajframeError, match=message):
            tj.convert(log, tmp_path / out, **options)


def test_the_command(tmp_path, cli):
    (tmp_path / "log.csv").write_text(CLEAN.replace("reward", "gain"), encoding="utf-8")
    result = cli(
        "convert", "log.csv", "--out", "runs", "--column", "reward=gain", "--time-limit", 3, "--tag", "a=b", "--json"
    )
    assert json.loads(result.stdout) == {
        "path": "runs/log",
        "to": "parquet",
        "runs": ["log"],
        "steps": 5,
        "episodes": 2,
    }
    assert result.stderr.count("gain as reward") == 1
    assert tj.episodes(tj.read(tmp_path / "runs"))["ending"].to_list() == ["truncated", "terminated"]
    assert "already exists" in cli("convert", "runs", "--out", "log.csv", status=2).stderr


def test_a_table_in_memory_is_converted_and_recomputed_as_its_file_is(tmp_path):
    table = pl.read_csv(CLEAN.encode()).rename({"reward": "gain"}).with_columns(run=pl.lit("mine"))
    options = {"columns": {"reward": "gain"}}
    table.write_csv(tmp_path / "log.csv")
    assert_frame_equal(tj.read(tj.convert(table, tmp_path / "a", **options)), tj.read(tmp_path / "log.csv", **options))
    options |= {"estimator": "returns", "gamma": 0.5}
    for _ in range(2):  # the second call finds its work done
        steps = tj.read(tj.recompute(table.lazy(), tmp_path / "b", **options))
        assert steps["returns"].to_list() == [-615, -1233, 3, 2.125, 0.25]
    with pytest.raises(tj.TrajframeError, match="mine"):
        tj.recompute(table.with_columns(gain=1), tmp_path / "b", **options)


def test_a_file_of_many_runs_is_parsed_once_even_where_it_outgrows_the_memory(tmp_path, monkeypatch):
    rows = np.arange(3000)
    table = pl.DataFrame({"run": rows // 10 % 30, "reward": rows * 1.0, "done": rows % 10 == 9})
    table.write_csv(tmp_path / "log.csv")
    parsed, read_csv = [], pl.read_csv
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(pl, "read_csv", lambda block, **options: parsed.append(block) or read_csv(block, **options))
    steps = tj.read(tj.convert(tmp_path / "log.csv", tmp_path / "runs"))
    assert sum(map(len, parsed)) < (tmp_path / "log.csv").stat().st_size
    assert_frame_equal(steps.sort("reward").select(pl.col("run").cast(int), "reward", "done"), table)
