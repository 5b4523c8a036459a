"""The option that a refusal or a warning advises is taken from its text and applied, and must give the right table."""

import ast
import re
import warnings

import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.formats.samples import quiet
from tests.formats.test_conventions import logged, marked, ring

pytestmark = quiet
_OPTION = re.compile(r"\b(columns|layout|time_limit)=(\{.*?\}|'.*?'|)")
PAID, TWO, APART = [1, 2, 3, 4], [[1, 2], [3, 4]], [[1, 3], [2, 4]]
ENDS, LANES = [0, 1, 0, 1], [0, 1, 0, 1]
STEPS = [[11, 12, 13], [21, 22, 23, 24, 25], [31, 32, 33, 34]]


def table(**columns):
    return pl.DataFrame({"reward": PAID} | columns)


def with_marks(convention):
    rows = logged(convention)
    rows["action"] += 1
    return marked(rows) | {"is_first": rows["first"], "is_last": rows["done"]}


def with_nulls(convention):
    return pl.DataFrame(marked(logged(convention), "done")).with_columns(pl.col("reward").replace(0, None), action=-1)


def discrete(convention):
    rows = marked(logged(convention), "done")
    return rows | {"action": rows["action"].astype(int)}


BATCH = {"obs": np.zeros((2, 3, 2)), "reward": [[1, 2, 0], [3, 4, 0]], "done": [[0, 1, 0], [0, 1, 0]]}
BUFFER = {"obs": np.zeros((2, 2, 3)), "reward": APART}
DEMOS = {"obs": np.zeros((2, 2, 3)), "actions": np.ones((2, 2))}
# The source, words of the message, which of its options to take, what stands for NAME, and each episode's rewards.
CASES = {
    "no rewards": (pl.DataFrame({"gain": PAID, "done": ENDS}), "no column of rewards", 0, "gain", TWO),
    "no array of rewards": ({"gain": PAID, "done": ENDS}, "no array of rewards", 0, "gain", TWO),
    "no ends, a flag": (table(x=ENDS), "nothing says where", 0, "x", TWO),
    "no ends, lengths": ({"reward": PAID, "n": [2, 2]}, "nothing says where", 0, "n", TWO),
    "no ends, a limit": (table(), "nothing says where", 1, 2, TWO),
    "rivals": (table(dones=ENDS, is_done=ENDS), "could be done", 0, None, TWO),
    "a missing entry": (table(obs_0=PAID, obs_2=PAID, done=ENDS), "where number 1 should be", 0, None, TWO),
    "swapped": (table(episode=[0, 0, 1, 1], done=[5, 6, 7, 8]), "not true, false", 1, None, TWO),
    "a hole": (table(episode=[0, 0, 1, 1], t=[0, 5, 0, 5]), "goes from 0 to 5", 1, None, TWO),
    "a repeat, lanes": (table(episode=[0] * 4, t=[0, 0, 1, 1], x=LANES), "already has a row", 0, "x", APART),
    "a repeat, runs": (table(episode=[0] * 4, t=[0, 0, 1, 1], x=LANES), "already has a row", 1, "x", APART),
    "a repeat, no ids": (table(episode=[0] * 4, t=[0, 1, 0, 1]), "already has a row", 2, None, TWO),
    "after done, starts": (table(episode=[0, 0, 1, 1], done=[1, 0, 1, 0]), "goes on, though", 0, "done", TWO),
    "after done, lanes": (table(episode=[0] * 4, done=[0, 0, 1, 1], x=LANES), "goes on, though", 1, "x", APART),
    "after done, success": (table(episode=[0, 0, 1, 1], done=[1] * 4), "goes on, though", 2, None, TWO),
    "after done, no ids": (table(episode=[0] * 4, done=ENDS), "goes on, though", 3, None, TWO),
    "interleaved, lanes": (table(t=[0, 0, 1, 1], x=LANES), "seems to begin", 0, "x", APART),
    "interleaved, ids": (table(t=[0, 0, 1, 1], x=LANES), "seems to begin", 1, "x", APART),
    "no counter": (table(t=[0, 7, 3, 2], done=ENDS), "seems to begin", 2, None, TWO),
    "flags disagree": (table(done=[0] * 4, terminated=ENDS), "disagrees with", 0, None, TWO),
    "states apart": (table(obs=[0, 5, 1, 6], next_obs=[1, 6, 2, 7], x=LANES), "is seldom", 0, "x", APART),
    "next state's shape": (table(obs=np.eye(4), next_obs=list("abcd"), done=ENDS), "type or shape", 1, None, TWO),
    "rlds": (with_marks("final_last"), "do not show which row", 0, None, STEPS),
    "dreamer": (with_marks("reset_first"), "do not show which row", 1, None, STEPS),
    "is_last on a step": (table(is_first=[1, 0, 1, 0], is_last=ENDS), "do not show", slice(2, 4), None, TWO),
    "some resets": (
        pl.DataFrame({"obs": range(6), "reward": [None, 1, 2, 0, 3, 4], "episode": [0, 0, 0, 1, 1, 1]}),
        "is empty",
        1,
        None,
        TWO,
    ),
    "padded": (BATCH, "may be an episode", 0, None, TWO),
    "dones, first": (BUFFER | {"dones": [[1, 1], [0, 0]]}, "first row, as in CleanRL", 0, None, TWO),
    "dones, last": (BUFFER | {"dones": [[0, 0], [1, 1]]}, "first row, as in CleanRL", 1, None, TWO),
    "long rows": (DEMOS, "as if it held an episode", 0, None, [[None] * 2] * 2),
    **{name: (discrete(name), "zeros or empty", 0, None, STEPS) for name in ("reset_first", "final_last")},
    "zeros are steps": (discrete("final_last"), "zeros or empty", 1, None, [[*paid, 0] for paid in STEPS]),
    "wrapped": (ring(6, 4) | {"ptr": 2}, "write pointer", 0, None, [[4, 5], [6, 7]]),
    "filled": (ring(6, 6) | {"ptr": 4}, "write pointer", 1, None, [[2, 3, 4, 5]]),
    "size": (ring(6, 6) | {"size": 4}, "how far a buffer", 0, None, [[2, 3, 4, 5]]),
    "no size": (ring(6, 6) | {"size": 4}, "how far a buffer", 1, None, [[2, 3, 4, 5], [6, 7]]),
    "empty first rewards": (with_nulls("reset_first"), "reward is empty", 0, None, STEPS),
    "late rewards": (with_nulls("late_rewards"), "reward is empty", 1, None, STEPS),
    "no pointer": (ring(6, 6) | {"pos": 4}, "write pointer", 2, None, [[2, 3, 4, 5], [6, 7]]),
    "time-outs": (table(obs=[0, 1, 0, 1], next_obs=[1, 2, 1, 2], terminal=[0] * 4), "is not the next", 0, 2, TWO),
}


@pytest.mark.parametrize(("source", "words", "choice", "name", "rewards"), CASES.values(), ids=CASES)
def test_advice_gives_the_right_table(source, words, choice, name, rewards):
    with warnings.catch_warnings(action="error", category=tj.TrajframeWarning):
        with pytest.raises((tj.TrajframeError, tj.TrajframeWarning), match=words) as caught:
            tj.as_steps(source)
        offered = _OPTION.findall(str(caught.value))
        taken = offered[choice] if isinstance(choice, slice) else [offered[choice]]
        options = {key: ast.literal_eval(text.replace("NAME", str(name)) or repr(name)) for key, text in taken}
        steps = tj.as_steps(source, **options)
    assert steps.group_by("run", "episode", maintain_order=True).agg("reward")["reward"].to_list() == rewards
