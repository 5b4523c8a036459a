"""Stored steps as another critic values them, or as another policy would have chosen them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.estimators.next_states import as_states
from trajframe.nets.critic import Critic
from trajframe.rollout.behaviors import CriticSource, FunctionCritic, PolicySource, as_critic
from trajframe.rollout.scoring import as_numpy, as_scorer, mask_column, score
from trajframe.table import arrow
from trajframe.table.boundaries import Frame, require_columns, require_table, with_keys
from trajframe.table.endings import what_follows
from trajframe.table.flags import FLAGS
from trajframe.table.schema import KEY

BATCH_ROWS = 16_384
BATCH_BYTES = 16 * 2**20
_ENDS = pl.any_horizontal(f"={name}" for name in FLAGS)
_TURNS: WeakKeyDictionary[object, threading.Lock] = WeakKeyDictionary()

ValueFunction = Callable[[pl.Series, NDArray[Any]], NDArray[Any]]


def with_values(steps: Frame, critic: CriticSource) -> Frame:
    """`steps` with `value` and `final_value` from `critic`. Lazy in, lazy out; rows keep their order.

    `final_value` is 0 where an episode terminated, V(`final_state`) on the last row of any other, and null elsewhere,
    so batch cuts are cleared. A critic with several heads also sets `value_heads` and `final_value_heads`.

    critic: a `Critic`, a trained run or checkpoint, a Stable-Baselines3 model, an `Agent` that gives values, or any
        function from a batch of states (a NumPy array, or a dict of them) to a value for each. Batches are bounded in
        rows and bytes.

    >>> steps = tj.collect("Pendulum-v1", "random", n_episodes=1, max_episode_steps=2)
    >>> tj.with_values(steps, lambda states: np.full(len(states), -5))["value", "final_value"].rows()
    [(-5.0, None), (-5.0, -5.0)]
    """
    require_table(steps, "with_values")
    schema = steps.collect_schema()
    require_columns(schema, ["state"], "with_values")
    valuer = as_critic(critic)
    heads, values = len(valuer.scale) if isinstance(valuer, Critic) else 1, _values_of(valuer)

    def value_rows(packed: pl.Series) -> pl.Series:
        rows = packed.struct.unnest()
        step, last_rows = rows["=step"].to_numpy(), rows["=is_last"].arg_true().to_numpy()
        endings = what_follows(rows["=terminated"], rows.get_column("final_state", default=None), last_rows)
        final, known = np.zeros((len(rows), heads), np.float32), last_rows[~endings.lacks_final]
        if len(at := last_rows[endings.has_final]):
            finals = as_states(endings.finals, rows["state"].dtype)
            final[at] = _in_batches(values, finals, step[at] + 1, heads)
        lists = arrow.scatter(arrow.flat_lists(final[known]), known, len(rows))
        value = arrow.from_numpy(_in_batches(values, rows["state"], step, heads))
        return pl.Series(pa.StructArray.from_arrays([value, lists], ["value", "final"]))

    dtype = pl.Struct({"value": pl.Array(pl.Float32, heads), "final": pl.List(pl.Float32)})
    is_last = (_ENDS | (pl.col("=step") == pl.col("=open_end"))).alias("=is_last")
    inputs = pl.struct("state", "=step", "=terminated", is_last, *(["final_state"] if "final_state" in schema else []))
    value, final = map(pl.col("=values").struct.field, ("value", "final"))
    columns = {"value": value.arr.last(), "final_value": final.list.last()}
    if heads > 1:
        columns |= {"value_heads": value, "final_value_heads": final}
    joined = _with_open_ends(with_keys(steps.lazy(), prefix="="))
    # Streaming cuts batches by the thread count, which would move a network's last bits; a table in memory is spared.
    keyed: Frame = joined if isinstance(steps, pl.LazyFrame) else joined.collect(engine="in-memory")
    keyed = keyed.with_columns(inputs.map_batches(value_rows, dtype, is_elementwise=True).alias("=values"))
    return keyed.with_columns(**columns).drop(f"={name}" for name in (*KEY, *FLAGS, "values", "open_end"))


def _with_open_ends(keyed: pl.LazyFrame) -> pl.LazyFrame:
    """With the last step of each episode that no flag ends there. A window, unlike the join, would hold every row."""
    episode, step = ["=run", "=episode"], pl.col("=step")
    last_flagged = pl.when(_ENDS).then(step).max()
    ends = keyed.group_by(episode).agg(step.max().alias("=open_end"), is_open=last_flagged.ne_missing(step.max()))
    ends = ends.filter("is_open").drop("is_open")
    return keyed.join(ends, on=episode, how="left", nulls_equal=True, maintain_order="left")


def with_logprobs(steps: Frame, policy: PolicySource, *, action_mask: str | None = None) -> Frame:
    """`steps` with `target_logprob`: each stored action's log-probability under `policy`. Lazy in, lazy out.

    `logprob` stays the acting policy's, so `tj.vtrace` can compare the two.

    policy: a `Policy`, a trained run or checkpoint, a Stable-Baselines3 model, an `Agent` that has a `logprob`, or any
        function from a batch of states and one of actions to a log-probability for each.
    action_mask: the column of the masks that the actions were chosen under. By default it is the `action_mask` that
        `collect` and `train` store, if the steps have it. A function is given the masks if it names `mask`.

    >>> steps = tj.collect("CartPole-v1", n_episodes=2)
    >>> coin = lambda states, actions: np.full(len(states), np.log(0.5))
    >>> round(tj.with_logprobs(steps, coin)["target_logprob"].exp().mean(), 3)
    0.5
    """
    require_table(steps, "with_logprobs")
    schema, scorer = steps.collect_schema(), as_scorer(policy)
    scorer.require_logprobs()
    mask: str | None = action_mask or mask_column(scorer, schema)
    needed = ["state", "action", *([mask] if mask else [])]
    require_columns(schema, needed, "with_logprobs")
    function = _in_turn(scorer, score) if scorer.is_foreign else score

    def logprobs(packed: pl.Series) -> pl.Series:
        rows, out = packed.struct.unnest(), np.empty(len(packed), np.float32)
        for batch in _batches(packed):
            out[batch] = function(scorer, rows[batch], mask)
        return pl.Series(out)

    return steps.with_columns(target_logprob=pl.struct(needed).map_batches(logprobs, pl.Float32, is_elementwise=True))


def _values_of(critic: Critic | FunctionCritic) -> ValueFunction:
    if isinstance(critic, Critic):
        return critic.heads
    return _in_turn(critic, lambda states, _: critic.of_batch(as_numpy(states))[:, None])


def _in_turn(model: object, function: Callable[..., Any]) -> Callable[..., Any]:
    """polars and `recompute` call from several threads, and a user's model may not allow that."""
    turn = _TURNS.setdefault(model, threading.Lock())

    def call(*arguments: Any) -> Any:
        with turn:
            return function(*arguments)

    return call


def _batches(column: pl.Series) -> Iterator[slice]:
    size = min(BATCH_ROWS, max(1, int(BATCH_BYTES * len(column) // max(column.estimated_size(), 1))))
    return (slice(start, start + size) for start in range(0, len(column), size))


def _in_batches(values: ValueFunction, states: pl.Series, step: NDArray[Any], heads: int) -> NDArray[np.float32]:
    out = np.empty((len(states), heads), np.float32)
    for batch in _batches(states):
        out[batch] = values(states[batch], step[batch])
    return out
