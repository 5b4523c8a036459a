import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from trajframe.table import arrow
from trajframe.table.assembler import Assembler

ROWS = st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=60)


def one_at_a_time(rows):
    """Each episode's row numbers: those that ended, in order, and then the open ones."""
    ended, open_ = [], {}
    for number, (lane, done, _) in enumerate(rows):
        open_.setdefault(lane, []).append(number)
        if done:
            ended.append(open_.pop(lane))
    return ended + sorted(open_.values(), key=lambda episode: episode[-1])


def assemble(rows, **options):
    assembler, taken = Assembler(**options), []
    for number, (lane, done, take_now) in enumerate(rows):
        row = {"state": [number], "done": [done], "iteration": [number // 10], "final_value": [float(number)]}
        assembler.add(pa.table(row), np.array([lane]))
        taken += [assembler.take(can_wait=number % 2 == 1)] if take_now else []
    return [*filter(None, taken), assembler.take(unfinished=True)]


@given(ROWS)
def test_episodes_come_out_whole_in_the_order_that_they_end(rows):
    expected = [
        {
            "episode": episode,
            "step": step,
            "state": number,
            "final_value": number if step + 1 == len(numbers) or numbers[step + 1] // 10 != number // 10 else None,
        }
        for episode, numbers in enumerate(one_at_a_time(rows))
        for step, number in enumerate(numbers)
    ]
    steps = pa.concat_tables(each.steps for each in assemble(rows))
    assert steps.select(list(expected[0])).to_pylist() == expected


def test_a_few_ended_rows_among_many_open_ones_wait_only_if_they_can():
    assembler = Assembler()
    assembler.add(pa.table({"state": range(10), "done": [True] + [False] * 9}), np.zeros(10, np.int32))
    assert assembler.take(can_wait=True) is None and assembler.held_rows == 10
    assert assembler.take().steps["state"].to_pylist() == [0]


def test_large_chunks_are_gathered_as_small_ones_are(monkeypatch):
    def assembled():
        rng, assembler, taken = np.random.default_rng(0), Assembler(), []
        for number in range(9):
            image, vector = arrow.from_numpy(rng.integers(9, size=(8, 2, 3), dtype=np.uint8)), rng.random((8, 2))
            state = pa.StructArray.from_arrays([image, pa.array(list("abcdefgh"))], ["image", "word"])
            gaps = arrow.from_numpy(np.ma.masked_less(vector, 0.1))
            rows = {"state": state, "action": arrow.from_numpy(vector), "gaps": gaps, "done": rng.random(8) < 0.1}
            assembler.add(pa.table(rows), np.arange(8) % 3)
            taken += [assembler.take(unfinished=number == 8).steps] if number % 2 == 0 else []
        return pa.concat_tables(taken)

    small = assembled()
    monkeypatch.setattr("trajframe.table.assembler._LARGE_CHUNK_BYTES", 0)
    assert assembled().equals(small) and len(small) == 72


@given(ROWS)
def test_past_its_budget_it_gives_pieces_that_join_up_and_says_which(rows):
    episodes, homes, taken = {}, {}, assemble(rows, memory_budget=100)
    for index, each in enumerate(taken):
        for row in each.steps.to_pylist():
            assert row["step"] == len(episodes.setdefault(row["episode"], []))
            episodes[row["episode"]].append(row["state"])
            homes.setdefault(row["episode"], set()).add(index)
    assert sorted(episodes.values()) == sorted(one_at_a_time(rows))
    for index, each in enumerate(taken):
        assert set(each.split) == {episode for episode, where in homes.items() if index in where and len(where) > 1}
