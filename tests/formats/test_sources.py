import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.formats.samples import CLEAN, CORE, EXPECTED, quiet, read_text, said, shape_of
from trajframe.formats import limits
from trajframe.formats.sources import open_runs, select_runs, table_runs

pytestmark = quiet
THEIRS = EXPECTED.select(obs=pl.col("state").arr.to_list(), act="action", rew="reward", done="done", note="note")


def write_stream(path):
    with pa.ipc.new_stream(str(path), THEIRS.to_arrow().schema) as stream:
        stream.write_table(THEIRS.to_arrow(), max_chunksize=2)


WRITERS = {
    "a.parquet": THEIRS.write_parquet,
    "keys.parquet": THEIRS.with_columns(EXPECTED["episode"], EXPECTED["step"], run=pl.lit("x")).write_parquet,
    "a.arrow": THEIRS.write_ipc,
    "a.arrows": write_stream,
    "a.jsonl": THEIRS.write_ndjson,
    "a.json": THEIRS.write_json,
    "pretty.json": lambda path: path.write_text(json.dumps(THEIRS.to_dicts(), indent=2)),
    "columns.json": lambda path: path.write_text(json.dumps(THEIRS.to_dict(as_series=False))),
    "no-suffix": THEIRS.write_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("chunk", [20, limits.CHUNK_BYTES])
def test_each_tabular_format(tmp_path, monkeypatch, name, chunk):
    monkeypatch.setattr(limits, "CHUNK_BYTES", chunk)
    WRITERS[name](tmp_path / name)
    assert_frame_equal(tj.scan(tmp_path / name).select(EXPECTED.columns).collect(), EXPECTED)


def test_json_keys_may_come_late_and_be_nested(tmp_path):
    lines = [
        {"obs": {"x": 1, "v": [1, 2]}, "r": 1},
        {"obs": {"x": 2.5, "v": [3, 4]}, "r": 2, "done": True, "info": {"k": "a"}},
    ]
    steps = read_text(tmp_path, "\n".join(map(json.dumps, lines)), "log.jsonl")
    assert steps.select("state", "done", "info/k").rows() == [
        ({"x": 1, "v": [1, 2]}, False, None),
        ({"x": 2.5, "v": [3, 4]}, True, "a"),
    ]


def test_a_json_line_may_hold_an_episode(tmp_path):
    lines = [
        {"obs": [[0], [1], [2]], "acts": [1, 0], "rews": [1, 2], "seed": 3},
        {"obs": [[5], [6]], "acts": [1], "rews": [4], "seed": 4},
    ]
    steps = read_text(tmp_path, "\n".join(map(json.dumps, lines)), "log.jsonl")
    assert steps.select("episode", "reward", "final_state", "seed").rows() == [
        (0, 1, None, 3),
        (0, 2, [2], 3),
        (1, 4, [6], 4),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"r": 1, "done": 0}\n\n{"r": 1, "do', "line 3: not valid JSON"),
        ('{"r": 1, "done": 0}\n{"r": "n/a", "done": 1}', "line 2: r is 'n/a'"),
        ('{"r": [1, 2], "done": [0, 0, 1]}', "line 1: done has 3 entries for 2 rewards"),
        ('{"r": 1, "x": ' + "[" * 100_000, "nested more than"),
        ('{"x":' * 20 + "1" + "}" * 20, "nested more than"),
    ],
    ids=range(5),
)
def test_broken_json_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(tj.TrajframeError, match=message):
        read_text(tmp_path, text, "log.jsonl")


def rllib_batch(ids, steps, dones, obs):
    count = len(ids)
    return {
        "type": "SampleBatch",
        "eps_id": ids,
        "t": steps,
        "obs": obs or [[float(step)] for step in steps],
        "new_obs": obs or [[step + 1.0] for step in steps],
        "actions": [1] * count,
        "prev_rewards": [0.0] * count,
        "rewards": [1.0] * count,
        "dones": dones,
        "action_prob": [0.5] * count,
        "vf_preds": [2.0] * count,
        "agent_index": [0] * count,
        "infos": [{}] * count,
    }


@pytest.mark.parametrize("obs", [None, "BCJNGGhAWQAAAAAAAAB1XQAAAFKABZVOAAEA8RmMEm51bXB5"])
def test_rllib_batches_whose_episodes_cross_lines_and_files(tmp_path, obs):
    (tmp_path / "output-2.json").write_text(json.dumps(rllib_batch([77, 77, 5], [0, 1, 0], [False, True, False], obs)))
    (tmp_path / "output-10.json").write_text(json.dumps(rllib_batch([5], [1], [True], obs)))
    steps, notes = said(lambda: tj.read(tmp_path))
    assert steps.select("episode", "step", "value").rows() == [(77, 0, 2), (77, 1, 2), (5, 0, 2), (5, 1, 2)]
    np.testing.assert_allclose(steps["logprob"], np.log(0.5))
    assert steps["final_state"].to_list() == ([None] * 4 if obs else [None, [2], None, [2]])
    assert any("pickled" in note for note in notes) == bool(obs)


def test_rllib_parquet_rows(tmp_path):
    batch = rllib_batch(["ab", "ab"], [0, 1], None, None) | {
        "terminateds": [False, False],
        "truncateds": [False, True],
        "action_logp": [-1.0, -2.0],
    }
    pl.DataFrame({key: value for key, value in batch.items() if key not in ("dones", "infos")}).write_parquet(
        tmp_path / "0.parquet"
    )
    steps = tj.read(tmp_path)
    assert shape_of(steps) == [(2, "truncated")] and steps["logprob"].to_list() == [-1, -2]


@pytest.mark.parametrize("kept", ["episode step done", "episode", "episode done", "step", "done"])
def test_a_folder_of_pieces_is_one_run_in_natural_order(tmp_path, kept):
    table = pl.read_csv(CLEAN.encode()).drop({"episode", "step", "done"} - set(kept.split()))
    for name, rows in {"log-2": table[:4], "log-10": table[4:]}.items():
        rows.write_csv(tmp_path / f"{name}.csv")
    (tmp_path / "params.json").write_text('{"lr": 0.1}')
    (tmp_path / "notes.txt").write_text("reward went up")
    steps = tj.read(tmp_path)
    assert_frame_equal(steps.select(CORE), EXPECTED.select(CORE))
    assert tj.runs(tmp_path).select("run", "steps").rows() == [(tmp_path.name, 5)]


@pytest.mark.parametrize("kept", ["episode step", "episode", "episode done"])
def test_ids_that_restart_in_each_file_are_never_merged(tmp_path, kept):
    for name in "ab":
        pl.read_csv(CLEAN.encode()).select("reward", *kept.split()).write_csv(tmp_path / f"{name}.csv")
    assert shape_of(tj.read(tmp_path)) == [(3, "terminated"), (2, "terminated")] * 2


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for seed in "01":
        (tmp_path / f"seed{seed}").mkdir()
        (tmp_path / f"seed{seed}" / "log.csv").write_text(CLEAN)
    assert tj.read(tmp_path, run="seed1-log")["run"].to_list() == ["seed1-log"] * 5


def test_stray_files_beside_stored_runs_are_passed_over_unless_named(tmp_path):
    runs = tmp_path / "runs"
    tj.write(EXPECTED, runs, name="ours")
    tj.convert(runs, runs / "export.csv")
    (runs / "log.csv").write_text(CLEAN)
    (runs / "ours" / "plot.png").write_bytes(b"\x89PNG\0\0\0")
    steps, notes = said(lambda: tj.read(runs))
    assert len(steps) == 5 and "export.csv" in notes[0]
    assert tj.runs([runs, runs / "log.csv"])["run"].to_list() == ["ours", "log"]
    with pytest.raises(tj.TrajframeError, match="two runs are named 'ours'"):
        tj.read([runs, runs / "export.csv"])


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.npz", "a.hdf5", "a.csv", "a.csv.gz", "a.jsonl", "a.png"])
def test_a_damaged_file_is_named(tmp_path, name):
    with pytest.raises(tj.TrajframeError, match=name):
        read_text(tmp_path, np.random.default_rng(0).bytes(2000), name)


def test_a_pickle_is_refused(tmp_path):
    with pytest.raises(tj.TrajframeError, match="never loaded"):
        read_text(tmp_path, pickle.dumps([1]), "rollouts.bin")


def test_reading_stored_runs_loads_no_foreign_reader(tmp_path):
    tj.write(EXPECTED, tmp_path)
    heavy = {"trajframe.formats.files", "numba", "gymnasium"}
    code = f"import sys, trajframe as tj; tj.read(sys.argv[1]); print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [range(5), [10, 9, 9000, 2, 1]])
def test_json_that_pandas_saved(tmp_path, orient, index):
    pd.DataFrame(THEIRS.to_dict(as_series=False), index=index).to_json(tmp_path / "a.json", orient=orient)
    assert_frame_equal(tj.read(tmp_path / "a.json").select(EXPECTED.columns), EXPECTED)


def test_lines_with_a_value_for_each_agent_are_not_taken_for_pandas_tables(tmp_path):
    line = json.dumps({"reward": {"0": 1, "1": 2}, "done": {"0": False, "1": True}})
    with pytest.raises(tj.TrajframeError):
        read_text(tmp_path, f"{line}\n{line}", "log.jsonl")


def test_only_a_lazy_scan_leaves_checksums_unverified(tmp_path):
    rewards = np.random.default_rng(0).random(2000)
    tj.write(pl.DataFrame({"episode": 0, "reward": rewards}), tmp_path, name="a")
    (file,) = (tmp_path / "a").glob("*.parquet")
    column = pq.read_metadata(file).row_group(0).column(pq.read_schema(file).names.index("reward"))
    data = bytearray(file.read_bytes())
    data[(column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size // 2] ^= 1
    file.write_bytes(data)
    for read in (lambda: tj.read(tmp_path), lambda: open_runs(tmp_path)[0].steps.select("reward").collect()):
        with pytest.raises(tj.TrajframeError, match=file.name):
            read()
    assert "Parquet SCAN" in tj.scan(tmp_path).explain()


def test_reading_can_go_on_past_the_files_that_fail(tmp_path):
    for name, steps in {"a": "01", "b": "02", "c": "012"}.items():
        (tmp_path / f"{name}.csv").write_text("episode,t,r\n" + "".join(f"{name},{step},1\n" for step in steps))
    (tmp_path / "d.npz").write_bytes(b"no archive")
    errors = {}
    runs = open_runs(tmp_path, on_error=errors.__setitem__)
    assert [len(run.steps.collect()) for run in runs] == [2, 3]
    assert errors.keys() == {tmp_path / "b.csv", tmp_path / "d.npz"}
    hole = pickle.loads(pickle.dumps(errors[tmp_path / "b.csv"]))
    assert (hole.kind, hole.place.file, hole.place.line) == ("hole", tmp_path / "b.csv", 3)
    assert str(hole) == f"{hole.problem}. {hole.remedy}"


@pytest.mark.parametrize("names", ["aabbb", "abbab"])
def test_a_table_in_memory_is_split_into_its_runs(names):
    table = pl.DataFrame({"run": list(names), "reward": range(5)})
    for given in (table, table.lazy()):
        (chosen,) = select_runs(table_runs(given), run="b")
        assert chosen.steps.collect()["reward"].to_list() == [row for row, name in enumerate(names) if name == "b"]


def test_advice_is_in_the_callers_language_and_free_of_control_codes(tmp_path, cli):
    with pytest.raises(tj.TrajframeError, match=r'columns=\{"done": "NAME"\}.*time_limit=') as caught:
        read_text(tmp_path, "\x1b[2Jx,reward\n1,2\n")
    shell = cli("describe", tmp_path / "log.csv", status=2).stderr
    assert "--column done=NAME" in shell and "--time-limit" in shell and "--" not in caught.value.remedy
    assert "\x1b" not in shell + str(caught.value)


def test_an_option_for_the_steps_does_not_make_a_side_file_fatal(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace("reward", "gain"))
    (tmp_path / "episodes.jsonl").write_text('{"episode_index": 0, "length": 3}')
    assert tj.read(tmp_path, columns={"reward": "gain"})["reward"].equals(EXPECTED["reward"])
    (tmp_path / "other.csv").write_text(CLEAN)
    with pytest.raises(tj.TrajframeError, match=r"other\.csv has no column 'gain'"):
        tj.read(tmp_path, columns={"reward": "gain"})


def test_parquet_whose_arrays_are_mostly_null(tmp_path):
    ends = pl.when("done").then(pl.col("state"))
    EXPECTED.select(obs="state", rew="reward", done="done", final_obs=ends).write_parquet(tmp_path / "a.parquet")
    assert tj.read(tmp_path / "a.parquet")["final_state"].to_list() == [None, None, [0, 1], None, [0.75, 4.5]]
