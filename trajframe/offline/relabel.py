"""Stored steps as another critic values them, or as another policy would have chosen them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from trajframe.errors import TrajframeError
from trajframe.estimators.next_states import as_states
from trajframe.nets.critic import Critic
from trajframe.nets.policy import Policy
from trajframe.store.files import StrPath
from trajframe.table import arrow
from trajframe.table.boundaries import Frame, require_columns, require_table, with_keys
from trajframe.table.flags import FLAGS
from trajframe.table.schema import KEY

BATCH_ROWS = 16_384
BATCH_BYTES = 16 * 2**20

ValueFunction = Callable[[pl.Series, NDArray[Any]], NDArray[Any]]


def with_values(steps: Frame, critic: Critic | StrPath | Callable[[Any], Any]) -> Frame:
    """`steps` with `value` and `final_value` from `critic`. Lazy in, lazy out; rows keep their order.

    `critic` is a `Critic`, a trained run or checkpoint, or any function from a batch of states (a NumPy array, or a
    dict of them) to a value for each. Batches are bounded in rows and bytes. `final_value` is 0 where an episode
    terminated, V(`final_state`) on the last row of any other, and null elsewhere, so batch cuts are cleared. A critic
    with several heads also sets `value_heads` and `final_value_heads`.
    """
    require_table(steps, "with_values")
    schema = steps.collect_schema()
    require_columns(schema, ["state"], "with_values")
    critic = critic if callable(critic) else _loaded(Critic, critic)
    heads = len(critic.scale) if isinstance(critic, Critic) else 1
    values = _values_of(critic)

    def value_rows(packed: pl.Series) -> pl.Series:
        rows = packed.struct.unnest()
        step, ended = rows["=step"].to_numpy(), rows["=terminated"].fill_null(False).to_numpy()
        final, known = np.zeros((len(rows), heads), np.float32), ended.copy()
        if "final_state" in schema and len(at := np.flatnonzero(rows["final_state"].is_not_null().to_numpy() & ~ended)):
            finals = as_states(rows["final_state"].gather(at), rows["state"].dtype)
            final[at], known[at] = _in_batches(values, finals, step[at] + 1, heads), True
        lists = arrow.scatter(arrow.flat_lists(final[known]), np.flatnonzero(known), len(rows))
        value = arrow.from_numpy(_in_batches(values, rows["state"], step, heads))
        return pl.Series(pa.StructArray.from_arrays([value, lists], ["value", "final"]))

    dtype = pl.Struct({"value": pl.Array(pl.Float32, heads), "final": pl.List(pl.Float32)})
    inputs = pl.struct("state", "=step", "=terminated", *(["final_state"] if "final_state" in schema else []))
    both = pl.col("=values").struct
    is_last = pl.col("=done") | (pl.col("=step") == pl.col("=open_end"))
    value, final = both.field("value"), pl.when(is_last).then(both.field("final"))
    columns = {"value": value.arr.last(), "final_value": final.list.last()}
    if heads > 1:
        columns |= {"value_heads": value, "final_value_heads": final}
    joined = _with_open_ends(with_keys(steps.lazy(), prefix="="))
    # Streaming cuts batches by the thread count, which would move a network's last bits; a table in memory is spared.
    keyed: Frame = joined if isinstance(steps, pl.LazyFrame) else joined.collect(engine="in-memory")
    keyed = keyed.with_columns(inputs.map_batches(value_rows, dtype, is_elementwise=True).alias("=values"))
    return keyed.with_columns(**columns).drop(f"={name}" for name in (*KEY, *FLAGS, "values", "open_end"))


def _with_open_ends(keyed: pl.LazyFrame) -> pl.LazyFrame:
    """With the last step of each episode that is not done. A window in place of the join would hold every row."""
    episode = ["=run", "=episode"]
    ends = keyed.group_by(episode).agg(pl.max("=step").alias("=open_end"), pl.col("=done").any())
    ends = ends.filter(~pl.col("=done")).drop("=done")
    return keyed.join(ends, on=episode, how="left", nulls_equal=True, maintain_order="left")


def with_logprobs(steps: Frame, policy: Policy | StrPath | Callable[[Any, Any], Any]) -> Frame:
    """`steps` with `target_logprob`: each stored action's log-probability under `policy`. Lazy in, lazy out.

    `policy` is a `Policy`, a trained run or checkpoint, or any function from a batch of states and one of actions to
    a log-probability for each. `logprob` stays the acting policy's, so `tj.vtrace` can compare the two.
    """
    require_table(steps, "with_logprobs")
    require_columns(steps.collect_schema(), ["state", "action"], "with_logprobs")
    policy = policy if callable(policy) or isinstance(policy, Policy) else _loaded(Policy, policy)
    function = policy.logprob if isinstance(policy, Policy) else _on_arrays(policy)

    def logprobs(packed: pl.Series) -> pl.Series:
        rows, out = packed.struct.unnest(), np.empty((len(packed), 1), np.float32)
        for batch in _batches(packed):
            out[batch] = _one_each(function(rows["state"][batch], rows["action"][batch]), out[batch], "policy")
        return pl.Series(out[:, 0])

    column = pl.struct("state", "action").map_batches(logprobs, pl.Float32, is_elementwise=True)
    return steps.with_columns(target_logprob=column)


def _loaded(kind: type[Critic] | type[Policy], path: object) -> Any:
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise TrajframeError(
            f"expected a tj.{kind.__name__}, a run, a checkpoint or a function, not {type(path).__name__}."
        )
    return kind.load(path)


def _values_of(critic: Critic | Callable[[Any], Any]) -> ValueFunction:
    if isinstance(critic, Critic):
        return critic.heads
    function = _on_arrays(critic)
    return lambda states, _: function(states)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking columns. polars calls from several threads, and a user's model may not allow that."""
    turn = threading.Lock()

    def call(*columns: pl.Series) -> Any:
        with turn:
            return function(*map(_as_numpy, columns))

    return call


def _as_numpy(column: pl.Series) -> Any:
    if column.has_nulls():
        raise TrajframeError(f"{column.name} has nulls. Fill them, or filter out their episodes.")
    if column.dtype == pl.Struct:
        return {field.name: _as_numpy(field) for field in column.struct.unnest()}
    if column.dtype in (pl.Array, pl.List):
        return arrow.to_numpy(column.to_arrow(), column.name).copy()
    return column.to_numpy(writable=True)


def _batches(column: pl.Series) -> Iterator[slice]:
    size = min(BATCH_ROWS, max(1, int(BATCH_BYTES * len(column) // max(column.estimated_size(), 1))))
    return (slice(start, start + size) for start in range(0, len(column), size))


def _in_batches(values: ValueFunction, states: pl.Series, step: NDArray[Any], heads: int) -> NDArray[np.float32]:
    out = np.empty((len(states), heads), np.float32)
    for batch in _batches(states):
        out[batch] = _one_each(values(states[batch], step[batch]), out[batch], "critic")
    return out


def _one_each(answer: Any, like: NDArray[Any], who: str) -> NDArray[Any]:
    # A torch tensor that carries gradients, or lives on another device, cannot be read as it is.
    answer = answer.detach().cpu() if hasattr(answer, "detach") else answer
    numbers = np.asarray(answer)
    if numbers.dtype.kind not in "biuf" or numbers.shape not in ((len(like),), like.shape):
        raise TrajframeError(
            f"the {who} was given {len(like):,} states and returned {numbers.dtype} of shape {numbers.shape}. "
            "It must return a number for each."
        )
    return numbers.reshape(like.shape)
