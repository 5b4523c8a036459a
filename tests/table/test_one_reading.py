"""Every verb reads a table's keys and flags as one slow loop over its rows does."""

import math
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import trajframe as tj
from trajframe.table.boundaries import BrokenEpisode, NullColumn

FLAGS = ("done", "terminated", "truncated")
ENDINGS = [(True, True, False), (True, False, True), (True, True, True), (False, False, False), (False, True, False)]
FINAL_VALUE = 0.5


@st.composite
def tables(draw):
    """Each row has its own `id`, and a reward of 2**id, so that a sum tells exactly which rows are in it."""
    rng, rows = draw(st.randoms(use_true_random=True)), []
    for run in "ab"[: rng.randint(1, 2)]:
        for episode in rng.sample(range(4), rng.randint(1, 3)):
            first = rng.choice([0, 0, 0, 2])
            steps = list(range(first, first + rng.randint(1, 5)))
            for _ in range(rng.choice([0] * 8 + [1, 2])):  # a hole, a repeat, or one that hides the other
                steps[rng.randrange(len(steps))] = rng.randrange(first, first + len(steps) + 1)
            for place, step in enumerate(sorted(steps), 1):
                flags = rng.choice(ENDINGS) if place == len(steps) or rng.random() < 0.08 else (False,) * 3
                rows.append((run, episode, step, *flags))
    if rng.random() < 0.4:
        rng.shuffle(rows)
    table = pl.DataFrame(rows, ["run", "episode", "step", *FLAGS], orient="row")
    unknown = rng.choice([0, 0, 0.3])
    for name in FLAGS:
        dtype = rng.choice([pl.Boolean, pl.Int8, pl.Float64])
        gap = pl.lit(rng.choice([None, math.nan]) if dtype == pl.Float64 else None, dtype)
        is_gap = pl.Series([rng.random() < unknown for _ in rows])
        table = table.with_columns(pl.when(is_gap).then(gap).otherwise(pl.col(name).cast(dtype)).alias(name))
    kept = [name for name in table.columns if rng.random() < 0.65]
    table = table.select(kept if set(kept) - {"run"} else [*kept, "done"]).with_row_index("id")
    return table.with_columns(reward=2.0 ** pl.col("id"), value=0.0, final_value=FINAL_VALUE)


def read_flags(row):
    """Whether the row ends its episode, and whether it terminated. None where it cannot tell."""
    done, terminated, truncated = (None if x is None or math.isnan(x) else bool(x) for x in map(row.get, FLAGS))
    if (done, terminated, truncated) == (None,) * 3:
        return (None, None) if row.keys() & set(FLAGS) else (False, False)
    return bool(done or terminated or truncated), bool(done and not truncated) if terminated is None else terminated


def read_episodes(table):
    """The rows of each (run, episode) in step order, with `step`, `ends` and `terminated` on each."""
    episodes, latest = defaultdict(list), {}
    for row in table.to_dicts():
        run = row.setdefault("run", "run")
        row["ends"], row["terminated"] = read_flags(row)
        if "episode" not in row:
            before = latest.get(run)
            is_new = before and (before["ends"] or ("step" in row and row["step"] <= before["step"]))
            row["episode"] = before["episode"] + bool(is_new) if before else 0
        row.setdefault("step", len(episodes[run, row["episode"]]))
        episodes[run, row["episode"]].append(row)
        latest[run] = row
    return {key: sorted(rows, key=lambda row: row["step"]) for key, rows in sorted(episodes.items())}


def faults_of(rows):
    rises = [after["step"] - row["step"] for row, after in pairwise(rows)]
    found = {
        "hole": any(rise > 1 for rise in rises),
        "repeated_key": 0 in rises,
        "step_after_done": any(row["ends"] and row["step"] < rows[-1]["step"] for row in rows),
    }
    return {kind for kind, is_found in found.items() if is_found}


def faults_in(episodes):
    return set().union(*map(faults_of, episodes.values()))


def is_complete(rows):
    return not faults_of(rows) and rows[0]["step"] == 0 and any(row["ends"] for row in rows)


def futures(episodes):
    """For each row by `id`, the rows from it to the next end."""
    found = {}
    for rows in episodes.values():
        for start, row in enumerate(rows):
            stop = next((place for place in range(start, len(rows)) if rows[place]["ends"]), len(rows))
            found[row["id"]] = rows[start : stop + 1]
    return [found[number] for number in sorted(found)]


def total(rows):
    return sum(row["reward"] for row in rows)


@contextmanager
def messages():
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    said += [str(warning.message) for warning in caught]


def says(said, words):
    return sum(words in message for message in said)


@given(tables())
def test_the_estimators(table):
    episodes = read_episodes(table)
    faults, ahead = faults_in(episodes), futures(episodes)
    if not {"episode", "step"} & set(table.columns) and any(rows[0]["ends"] is None for rows in ahead):
        with pytest.raises(NullColumn):
            table.select(tj.returns(1))
        return
    if faults - {"step_after_done"}:
        with pytest.raises(BrokenEpisode):
            table.select(tj.returns(1))
        return
    with messages() as said:
        assert table.select(tj.returns(1))["returns"].to_list() == [*map(total, ahead)]
    is_cut = any(not rows[-1]["ends"] for rows in ahead)
    can_tell = bool(set(FLAGS) & set(table.columns)) and any(rows[0]["ends"] is not None for rows in ahead)
    assert (says(said, "goes on"), says(said, "cut off")) == (bool(faults), is_cut and can_tell)
    with messages():
        if any(rows[-1]["terminated"] is None for rows in ahead):
            with pytest.raises(tj.TrajframeError, match="done is null"):
                table.select(tj.gae(1, 1))
        else:
            expected = [total(rows) + FINAL_VALUE * (not rows[-1]["terminated"]) for rows in ahead]
            assert table.select(tj.gae(1, 1))["advantage"].to_list() == expected


@given(tables())
def test_episodes_and_describe(table):
    episodes = read_episodes(table)
    expected = [(*key, len(rows), total(rows), is_complete(rows), ending_of(rows)) for key, rows in episodes.items()]
    columns = ["run", "episode", "length", "episode_return", "complete", "ending"]
    assert tj.episodes(table).select(columns).rows() == expected

    with messages() as said:
        summary = tj.describe(table)
    assert len(said) == bool(faults_in(episodes))
    for run in summary.iter_rows(named=True):
        own = [rows for (name, _), rows in episodes.items() if name == run["run"]]
        earned = [total(rows) for rows in own if is_complete(rows)]
        assert (run["episodes"], run["incomplete"]) == (len(own), len(own) - len(earned))
        assert run["mean_return"] == (pytest.approx(sum(earned) / len(earned)) if earned else None)


def ending_of(rows):
    if any(row["terminated"] for row in rows):
        return "terminated"
    return "truncated" if any(row["ends"] for row in rows) else "unfinished"


@given(tables())
def test_write(table):
    episodes = read_episodes(table)
    faults = faults_in(episodes)
    with tempfile.TemporaryDirectory() as out:
        if faults - {"step_after_done"}:
            with pytest.raises(BrokenEpisode) as refusal:
                tj.write(table, out)
            assert refusal.value.kind in faults_of(episodes[refusal.value.run, refusal.value.episode])
            return
        with messages() as said:
            stored = tj.read(tj.write(table, out, name=None if "run" in table.columns else "run"))
    assert len(said) == bool(faults)

    def facts(found):
        names = ("id", "step", "ends", "terminated")
        return {key: [[row[name] for name in names] for row in rows] for key, rows in found.items()}

    assert facts(read_episodes(stored)) == facts(episodes)


@given(tables())
def test_check(table):
    episodes, expected = read_episodes(table), set()
    for (run, _), rows in episodes.items():
        # An end that `done` denies is reported as that, and not also as the start of steps too many.
        if any(row["ends"] and row.get("done") == 0 for row in rows):
            expected.add((run, "flags_disagree"))
        agreed = [row | {"ends": row["ends"] and row.get("done") != 0} for row in rows]
        expected |= {(run, kind) for kind in faults_of(agreed)}
    found = set(tj.check(table).select("run", "finding").rows())
    assert expected <= found
    assert not {kind for _, kind in found - expected} & {"hole", "repeated_key", "step_after_done"}


@given(tables())
def test_the_sampling_verbs(table):
    episodes = read_episodes(table)
    ids = {key: {row["id"] for row in rows} for key, rows in episodes.items()}
    assert {key: set(rows["id"]) for key, rows in tj.by_episode(table).items()} == ids

    complete = [ids[key] for key, rows in episodes.items() if is_complete(rows)]
    assert set(tj.sample_episodes(table, len(complete), seed=0, complete=True)["id"]) == set().union(*complete)
    with pytest.raises(tj.TrajframeError, match="cannot draw"):
        tj.sample_episodes(table, len(complete) + 1, seed=0, complete=True)

    with messages() as said:
        windows = tj.windows(table, 2)["id"].to_list()
    repeats = "repeated_key" in faults_in(episodes)
    left_out = sum(own.isdisjoint(first for first, _ in windows) for own in ids.values())
    assert says(said, "repeats") == repeats
    assert says(said, f"left out {left_out} of {len(episodes)} ") == bool(left_out)
    assert len(said) == repeats + bool(left_out)
    pairs = [pair for rows in episodes.values() for pair in pairwise(rows)]
    expected = [(a["id"], b["id"]) for a, b in pairs if b["step"] == a["step"] + 1 and not a["ends"]]
    assert repeats or Counter(map(tuple, windows)) == Counter(expected)


def with_states(table):
    """Each row's state is its `id`, and its final state is that plus 100."""
    state = pl.col("id").cast(pl.Float32)
    return table.with_columns(state=state, final_state=state + 100, action=pl.col("id") % 2, logprob=math.log(0.5))


def spelt_out(table):
    """The same rows with every key and flag, as the slow loop reads them, in step order."""
    rows = [row | {"run": run} for (run, _), own in read_episodes(table).items() for row in own]
    flags = [(bool(row["ends"]), bool(row["terminated"])) for row in rows]
    rows = [
        row | {"done": done, "terminated": ended, "truncated": done and not ended}
        for row, (done, ended) in zip(rows, flags, strict=True)
    ]
    return pl.DataFrame(rows).drop("ends").cast({"state": pl.Float32, "final_state": pl.Float32})


def outcome(call):
    """What `call` returns, or None if it is refused."""
    with messages():
        try:
            return call()
        except tj.TrajframeError:
            return None


def advantages(table):
    return outcome(lambda: table.with_columns(tj.gae(1, 1)).sort("id")["advantage"].to_list())


def episode_facts(table):
    """Each episode's rows and how it ended, whatever it is numbered."""
    episodes = read_episodes(table).values()
    return sorted(([(row["id"], row["step"]) for row in rows], ending_of(rows)) for rows in episodes)


def has_end_flags(table):
    """Without these, importing says in a note that it counts each episode's end as terminated."""
    return any(table[name].cast(pl.Float64).fill_nan(None).count() for name in FLAGS[:2] if name in table)


@settings(max_examples=20)
@given(tables(), st.sampled_from([{}, {"time_limit": 500}, {"layout": "generic", "columns": {"reward": "reward"}}]))
def test_recompute(table, options):
    with tempfile.TemporaryDirectory() as out:
        stored = outcome(lambda: tj.read(tj.recompute(table, out, gamma=1, lam=1, **options)))
    assert (stored if stored is None else stored.sort("id")["advantage"].to_list()) == advantages(table)
    assert stored is None or episode_facts(stored) == episode_facts(table)


@settings(max_examples=20)
@given(tables())
def test_importing_from_memory_and_through_parquet(table):
    """Importing may refuse what is doubtful, and may count steps anew with a note. Otherwise it reads the same."""
    is_whole = all(map(is_complete, read_episodes(table).values()))
    with tempfile.TemporaryDirectory() as out:
        table.write_parquet(file := f"{out}/steps.parquet")
        for read, source in ((tj.as_steps, table), (tj.read, file)):
            with messages() as said:
                try:
                    steps = read(source)
                except tj.TrajframeError:
                    assert not (is_whole and "episode" in table and len(set(FLAGS) & set(table.columns)) == 1)
                    continue
            if has_end_flags(table) and not says(said, "counted afresh") + says(said, "counts from 1"):
                assert episode_facts(steps) == episode_facts(table)


@settings(max_examples=15)
@given(tables())
def test_a_round_trip_through_numpy(table):
    table = table.with_columns(final_value=pl.when(pl.col("id") % 3 == 0).then("final_value"), iteration=pl.col("id"))
    arrays = tj.to_numpy(table)
    if not any(map(np.ma.is_masked, arrays.values())):  # polars itself drops a mask
        assert advantages(pl.DataFrame(arrays)) == advantages(table)
    direct, back = outcome(lambda: tj.as_steps(table)), outcome(lambda: tj.as_steps(arrays))
    assert (direct is None) == (back is None)
    if direct is not None and has_end_flags(table):
        assert_frame_equal(back, direct)


@settings(max_examples=30)
@given(tables())
def test_with_values(table):
    episodes, expected = read_episodes(table), {}
    for rows in episodes.values():
        for row in rows:
            is_last = row["ends"] or (row["step"] == rows[-1]["step"])
            expected[row["id"]] = (0 if row["terminated"] else row["id"] + 100) if is_last else None
    if "repeated_key" not in faults_in(episodes):
        valued = tj.with_values(with_states(table), lambda states: states)
        assert valued["value"].to_list() == valued["id"].to_list()
        assert dict(valued["id", "final_value"].rows()) == expected


@settings(max_examples=20)
@given(tables())
def test_fit_critic(table):
    def values(steps):
        return tj.fit_critic(steps, gamma=0.5, hidden=[4], updates=2)(np.arange(3.0)).tolist()

    found, episodes = outcome(lambda: values(with_states(table))), read_episodes(table)
    assert (found is None) == bool(faults_in(episodes) - {"step_after_done"})
    assert found is None or found == outcome(lambda: values(spelt_out(with_states(table))))


@settings(max_examples=25)
@given(tables(), st.sampled_from([None, 500]))
def test_estimate(table, time_limit):
    """Importance sampling for the policy that acted gives the complete episodes' mean return."""
    episodes = read_episodes(table)
    first_steps = {rows[0]["step"] for rows in episodes.values()}
    earned = [total(rows) for rows in episodes.values() if is_complete(rows)]
    options = {"gamma": 1, "method": "is", "horizon": math.inf, "time_limit": time_limit}

    def coin(states, actions):
        return np.full(len(states), math.log(0.5))

    found = outcome(lambda: tj.estimate(with_states(table), coin, **options))
    if faults_in(episodes) or 0 not in first_steps:
        assert found is None or min(first_steps) == 1
    elif earned:
        assert found["estimate", "behavior"].row(0) == pytest.approx([sum(earned) / len(earned)] * 2)
