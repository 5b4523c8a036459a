from dataclasses import replace

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from trajframe.store.sink import InMemory, Sink
from trajframe.table.assembler import Assembler
from trajframe.table.batch import StepBatch, join_lanes

# Each row is a lane, and how the step ends.
ROWS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from(["", "", "", "terminated", "truncated", "cut"])), min_size=1
)


def batch(rows, *, first=0, iteration=0):
    """States count the rows from `first`. A final state is 100 more than its row's, and each value is its state."""
    lane, ending = (np.array(column) for column in zip(*rows, strict=True))
    state = first + np.arange(len(rows))
    final_rows = np.array([row for row in range(len(rows)) if ending[row] or lane[row] not in lane[row + 1 :]])
    return StepBatch(
        lane=lane.astype(np.int32),
        state=state,
        action=state,
        reward=state.astype(float),
        terminated=ending == "terminated",
        truncated=ending == "truncated",
        cut=ending == "cut",
        value=state.astype(np.float32),
        iteration=np.full(len(rows), iteration, np.int32),
        final_rows=final_rows,
        final_state=100 + state[final_rows],
        final_value=(100 + state[final_rows]).astype(np.float32),
        annotations={"bonus": -state},
    )


def stored(batches, **options):
    sink = Sink(memory := InMemory(), (Discrete(1000), Discrete(1000)), assembler=Assembler(**options))
    for each in batches:
        sink.add(each)
    sink.close()
    return pa.concat_tables(memory.tables)


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_a_learner_sees_the_ends_and_next_values_that_are_stored(rounds):
    starts = np.cumsum([0, *map(len, rounds)])
    batches = [batch(rows, first=starts[number], iteration=number // 2) for number, rows in enumerate(rounds)]
    rows = [(lane, ending, number // 2) for number, each in enumerate(rounds) for lane, ending in each]
    following = {}
    for state, (lane, ending, iteration) in enumerate(rows):
        later = [other for other in range(state + 1, len(rows)) if rows[other][::2] == (lane, iteration)]
        following[state] = (later[0], False) if later and not ending else (100 + state, True)

    joined = join_lanes(batches)
    assert joined.state.tolist() == sorted(following, key=lambda state: rows[state][0])
    assert joined.column("bonus").tolist() == (-joined.state).tolist()
    next_values = joined.next_values(joined.value, joined.final_value)
    assert dict(zip(joined.state, zip(next_values, joined.ends, strict=True), strict=True)) == following
    finals = {row["state"]: row["final_state"] for row in stored(batches).to_pylist()}
    assert finals == {state: value if is_end else None for state, (value, is_end) in following.items()}


def test_a_cut_ends_an_episode_that_is_not_done():
    steps = stored([batch([(0, ""), (0, "cut"), (0, ""), (0, "terminated")])])
    assert steps.select(["episode", "step", "done", "final_state"]).to_pydict() == {
        "episode": [0, 0, 1, 1],
        "step": [0, 1, 0, 1],
        "done": [False, False, False, True],
        "final_state": [None, 101, None, 103],
    }


def test_only_the_first_episode_of_a_lane_joined_midway_starts_at_step_one():
    steps = stored([batch([(0, "truncated"), (1, ""), (1, "truncated"), (1, "truncated")])], midway_lanes=[1])
    assert steps.select(["episode", "step"]).to_pydict() == {"episode": [0, 1, 1, 2], "step": [0, 1, 2, 0]}


def test_filtering_keeps_each_row_with_its_finals_its_nulls_and_its_extras():
    whole = replace(
        batch([(0, "terminated"), (1, "truncated"), (0, ""), (0, "")]),
        logprob=np.ma.array([0, 1, 2, 3], np.float32, mask=[False, True, False, False]),
        extras={"word": pa.array(list("abcd"))},
    )
    steps = whole.filter(np.array([False, True, True, True])).to_arrow(Discrete(9), Discrete(9))
    assert steps.select(["final_state", "logprob", "word"]).to_pydict() == {
        "final_state": [101, None, 103],
        "logprob": [None, 2, 3],
        "word": list("bcd"),
    }
