"""The columns of the steps table, format 1."""

import numpy as np
import pyarrow as pa

FORMAT_VERSION = 1
# How deep the lists and structs of a column from outside may go.
MAX_NESTING = 16
KEY = ("run", "episode", "step")

# None marks a column whose type follows from a space.
COLUMN_TYPES: dict[str, pa.DataType | None] = {
    "run": pa.string(),
    "episode": pa.int64(),
    "step": pa.int32(),
    "state": None,
    "action": None,
    "reward": pa.float64(),
    "done": pa.bool_(),
    "logprob": pa.float32(),
    "value": pa.float32(),
    "terminated": pa.bool_(),
    "truncated": pa.bool_(),
    "final_state": None,
    "final_value": pa.float32(),
    "iteration": pa.int32(),
    "global_step": pa.int64(),
    "env": pa.string(),
}
COLUMNS = tuple(COLUMN_TYPES)
LANE_COLUMN = "lane"
FINAL_COLUMNS = ("final_state", "final_value", "final_value_heads")


def final_type(state: pa.DataType) -> pa.DataType:
    """The type of `final_state`: that of `state`, with each Array a flat List.

    The column is mostly null, and a null Array takes as much memory as a full one.
    """
    if pa.types.is_struct(state):
        return pa.struct([(field.name, final_type(field.type)) for field in state])
    if not pa.types.is_fixed_size_list(state):
        return state
    while pa.types.is_fixed_size_list(state):
        state = state.value_type
    return pa.list_(state)


def with_all_columns(steps: pa.Table, *, run: str, env: str | None) -> pa.Table:
    """`steps` with the format's columns first, in their types, null where unknown. Other columns follow.

    `run` is always set. `env` is set where the table has none.
    """
    columns = dict(zip(steps.column_names, steps.columns, strict=True))
    columns["run"] = _constant(run, steps.num_rows)
    if env is not None and ("env" not in columns or columns["env"].null_count == steps.num_rows):
        columns["env"] = _constant(env, steps.num_rows)
    standard: dict[str, pa.ChunkedArray] = {}
    for name, kind in COLUMN_TYPES.items():
        column = columns.pop(name, None)
        if column is None:
            unknown = final_type(standard["state"].type) if name == "final_state" else kind or pa.null()
            column = pa.nulls(steps.num_rows, unknown)
        standard[name] = column if kind is None or column.type == kind else column.cast(kind)
    return pa.table(standard | columns)


def _constant(text: str, length: int) -> pa.ChunkedArray:
    """One short chunk many times over, so that a long name costs no memory for each row."""
    encoded, size = text.encode(), min(length, 16_384)
    offsets = np.arange(size + 1, dtype=np.int32) * len(encoded)
    chunk = pa.StringArray.from_buffers(size, pa.py_buffer(offsets), pa.py_buffer(encoded * size))
    return pa.chunked_array([chunk[: length - start] for start in range(0, length, size or 1)], pa.string())
