import gzip
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.formats.samples import CLEAN, EXPECTED, quiet, read_text, said
from trajframe.formats import limits
from trajframe.formats.readers import column_types

pytestmark = quiet
HEADER, *ROWS = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def with_state_cells(form):
    rows = (row.split(",") for row in ROWS)
    lines = (",".join([*row[:2], form.format(*row[2:4]), *row[4:]]) for row in rows)
    return "\n".join(["episode,step,obs,action,reward,done,note", *lines])


WAYS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": '"' + SEMICOLONS.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,,,,,\n"),
    "title": 'Episode rewards, run 3\nRun,"one"\n\n' + CLEAN,
    "commented header": "# made today\n# " + CLEAN,
    "pandas index": "\n".join(["," + HEADER, *(f"{7 * index},{row}" for index, row in enumerate(ROWS))]),
    "pandas index twice": "\n".join([",Unnamed: 0," + HEADER, *(f"{i},{i},{row}" for i, row in enumerate(ROWS))]),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "header again": "\n".join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "other names": "\n".join(["Episode ID,T,Obs[0],Obs[1],ACT,rew,Dones,note", *ROWS]),
    "flags 0 and 1": CLEAN.replace("true", "1").replace("false", "0"),
    "flags 1.0": CLEAN.replace("true", "1.0").replace("false", "0.0"),
    "flags TRUE or blank": CLEAN.replace("true", "TRUE").replace("false", ""),
    "whole numbers as floats": re.sub(r"(?<![.\d_])(\d)(?=,)", r"\1.0", CLEAN),
    "thousands commas": CLEAN.replace("-1234.5", '"-1,234.5"'),
    "thousands points": SEMICOLONS.replace("-1234,5", "-1.234,5"),
    "thousands spaces": SEMICOLONS.replace("-1234,5", "-1\xa0234,5"),
    "typographic minus": CLEAN.replace("-", "−"),
    "json lists": with_state_cells('"[{}, {}]"'),
    "numpy lists": with_state_cells("[ {}  {} ]"),
    "tuples": with_state_cells('"({}, {})"'),
    "unquoted lists": with_state_cells("[{}, {}]"),
    "wrapped lists": with_state_cells('"[{}\n {}]"'),
    "reprs": with_state_cells('"array([{}, {}], dtype=float32)"'),
    "scalar reprs": with_state_cells('"[np.float32({}), np.float32({})]"'),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, way):
    steps = read_text(tmp_path, WAYS[way])
    assert_frame_equal(steps.select(EXPECTED.columns), EXPECTED)
    assert steps.columns[16:] == ["note"] and steps["run"][0] == "log"


@pytest.mark.parametrize("way", ["crlf", "wrapped lists", "semicolons and decimal commas", "blank rows"])
def test_the_size_of_chunks_does_not_matter(tmp_path, monkeypatch, way):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 5)
    assert_frame_equal(read_text(tmp_path, WAYS[way]).select(EXPECTED.columns), EXPECTED)


def test_gzip_and_savetxt(tmp_path):
    assert_frame_equal(
        read_text(tmp_path, gzip.compress(CLEAN.encode()), "log.csv.gz").select(EXPECTED.columns), EXPECTED
    )
    assert read_text(tmp_path, "# reward done\n1.0e+00  0\n2.5e+00  1\n", "log.txt")["reward"].to_list() == [1, 2.5]


def test_entries_gather_in_numeric_order(tmp_path):
    order = sorted(range(12), key=str)
    text = ",".join(f"obs_{i}" for i in order) + ",r,done\n" + ",".join(map(str, order)) + ",1,1\n"
    assert read_text(tmp_path, text)["state"].to_list() == [list(range(12))]


def test_matrices_and_parts_keep_their_shape(tmp_path):
    steps = read_text(tmp_path, 'obs.grid,obs.goal,r,done\n"[[1 2 3]\n [4 5 6]]",left,1,1\n')
    assert steps["state"].to_list() == [{"grid": [[1, 2, 3], [4, 5, 6]], "goal": "left"}]


def test_columns_can_be_named_and_unnamed(tmp_path):
    text = "x,y,gain,reward,fin,value\n1,2,5,7,1,high\n"
    steps = read_text(tmp_path, text, columns={"state": "y,x", "reward": "GAIN", "done": "fin", "value": ""})
    assert steps.select("state", "reward", "source_reward", "source_value").row(0) == ([2, 1], 5, 7, "high")


def test_other_columns_keep_what_they_say(tmp_path):
    text = "r,done,code,mixed,big,odd list,^.*$\n1,0,007,1,12345678901234567890123,[1],*\n1,1,8,n/a,2,[1 2],*\n"
    assert read_text(tmp_path, text)[:, 16:].rows() == [
        ("007", "1", "12345678901234567890123", [1], "*"),
        ("8", "n/a", "2", [1, 2], "*"),
    ]


def test_an_empty_column_rides_along(tmp_path):
    assert read_text(tmp_path, "r,done,value,remark\n1,1,,\n").columns[16:] == ["remark"]


def test_ids_that_lie_apart_are_joined_with_a_note(tmp_path):
    _, notes = said(lambda: read_text(tmp_path, "seed,episode,r\n0,0,1\n0,1,1\n1,0,1\n1,1,1\n"))
    assert 'columns={"run": "NAME"}' in notes[0]


def test_what_was_assumed_is_said_once(tmp_path):
    _, notes = said(lambda: read_text(tmp_path, WAYS["other names"]))
    assert len(notes) == 1 and "rew as reward" in notes[0] and "Obs[0], Obs[1] as state" in notes[0]
    assert "ends are counted as terminated" in notes[0] and "time_limit=" in notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\n" + CLEAN.replace("-1234.5", "n/a"), r"line 5: reward is 'n/a'.*columns=..reward"),
        (CLEAN.replace("a b", '"a\nb"').replace("3.0,true", ",true"), "line 5: reward is empty"),
        (CLEAN.replace("-1234.5", '"1,234"'), "line 3: reward is '1,234', whose mark could be"),
        (SEMICOLONS.replace("-1234,5", "1.234"), "line 3: reward is '1.234', whose mark could be"),
        (CLEAN.replace("-2.5", ""), "line 3: state_1 is empty"),
        (CLEAN.replace("true,z", "2,z"), "line 6: done is '2', not true"),
        (CLEAN.replace("1,1,0.75", "1,1.5,0.75"), "line 6: step is 1.5, not a count"),
        (CLEAN.replace("1,1,0.75", ",1,0.75"), "line 6: episode is empty"),
        (CLEAN + "2,0,0.", "line 7 has 3 cells"),
        (CLEAN.replace("a b", "a,b"), "line 2 has 9 cells.*quotes"),
        (CLEAN.replace("a b", '"a'), "line 2: a quotation mark"),
        (CLEAN.replace("note", "reward"), "two columns are named 'reward'"),
        (CLEAN.replace("reward", "rew").replace("note", "rewards"), "both rew and rewards could be reward"),
        (CLEAN.replace("state_1", "state_2"), "state_2 where number 1 should be"),
        ("obs,r,done\n[1 2],1,0\n[1 2 3],1,1\n", "line 3: obs has 3 entries"),
        ("obs,r,done\n[1 ... 2],1,1\n", "line 2: obs is .*shortened"),
        ("obs,r,done\n" + "[" * 40 + "1" + "]" * 40 + ",1,1\n", "nested more than 16"),
        ("x,gain\n1,2\n", "columns=..reward.*x, gain"),
        ("reward,done\n(2.5),1\n", r"line 2: reward is '\(2.5\)'"),
        ("episode,steps,reward\n0,9,9\n1,20,20\n2,11,11\n", "lists episodes, not steps"),
        ("reward\n1\n2\n", "nothing says where episodes end"),
        ('#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\n9.0,9,0.1\n', "monitor file"),
        ("1,2,3\n4,5,6\n", "no header"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (",".join(f"c{index}" for index in range(50_001)), "more than 50,000 columns"),
    ],
    ids=lambda value: value[-25:],
)
def test_what_is_broken_or_ambiguous_is_refused_by_place(tmp_path, text, message):
    with pytest.raises(tj.TrajframeError, match=message):
        read_text(tmp_path, text)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 1000)
    with pytest.raises(tj.TrajframeError, match=r"a line of .* takes more than"):
        read_text(tmp_path, "x" * 2000)


def test_demonstrations_need_no_reward(tmp_path):
    steps = read_text(tmp_path, "episode,obs_0,action\n0,1,0\n0,2,1\n")
    assert steps["reward"].dtype == pl.Float64 and steps["reward"].null_count() == 2


def test_a_hash_begins_a_comment_only_where_it_cannot_be_a_value(tmp_path):
    assert read_text(tmp_path, "run,r,done\n# 1,1,1\n# a remark\nb,2,1\n")["run"].to_list() == ["# 1", "b"]
    assert read_text(tmp_path, "r,done\n1,1\n# 5,1\n2,1\n")["reward"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("last", "expected"),
    [("0.5,1,7", (0.5, 7)), ("1,1,caf\xe9", (1, "café")), ("1,1,2.5", (1, 2.5)), ("1,1,", (1, None))],
)
def test_the_last_line_may_belie_the_head(tmp_path, monkeypatch, last, expected):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2**16)
    steps = read_text(tmp_path, ("r,done,x\n" + "1,0,3\n" * 30_000 + last).encode("cp1252"))
    assert steps.select("reward", "x").row(-1) == expected and str(steps["x"][20_000]) in ("3", "3.0")


@pytest.mark.parametrize(("last", "message"), [("1,1", "has 2 cells"), ("x,1,3", "r is 'x'"), ("1,1,3,4", "4 cells")])
def test_a_fault_far_below_the_head_is_refused_by_line(tmp_path, last, message):
    with pytest.raises(tj.TrajframeError, match=f"line 503:? .*{message}"):
        read_text(
            tmp_path, "r,done,x\n" + "1,0,3\n" * 500 + "\n" * (len(last) > 5) + "1,0,3\n" * (len(last) < 6) + last
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_never_taken_for_windows_1252(tmp_path, encoding):
    for lines, note in ((0, "Ã¤±×\x7f¿"), (20_000, "né 猫 🙂")):
        text = "r,done,note\n" + "1,0,abc\n" * lines + f"1,1,{note}\n"
        assert read_text(tmp_path, text.encode(encoding))["note"][-1] == note


def test_labels_keep_their_spelling(tmp_path):
    steps = read_text(tmp_path, "run,episode,r,a\n" + "1e-3,1.1,1,0\n" * 150 + "1e-3,1.10,1,0\n")
    assert steps.select("run", "source_episode").unique(maintain_order=True).rows() == [
        ("1e-3", "1.1"),
        ("1e-3", "1.10"),
    ]


@pytest.mark.parametrize("stacked_cells", [0, 5, 1000])
def test_columns_that_are_parsed_together_keep_their_own_types(tmp_path, monkeypatch, stacked_cells):
    monkeypatch.setattr(column_types, "_STACKED_CELLS", stacked_cells)
    file = tmp_path / "log.csv"
    header = "reward,done,obs_0,obs_1,obs_2,code,big,pair,other,word\n"
    file.write_text(header + f"1,0,1, 2.5,−3,007,{2**62},[1 2],[5 6],\n2,1,4,5,6,8,1,[3 4],,left\n", encoding="utf-8")
    assert tj.read(file).select("state", "code", "big", "pair", "other", "word").rows() == [
        ([1, 2.5, -3], "007", 2**62, [1, 2], [5, 6], None),
        ([4, 5, 6], "8", 1, [3, 4], None, "left"),
    ]
    file.write_text(file.read_text(encoding="utf-8").replace("4,5,6", "4,oops,6"), encoding="utf-8")
    with pytest.raises(tj.TrajframeError, match="line 3: obs_1 is 'oops'"):
        tj.read(file)
