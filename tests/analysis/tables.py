"""Small steps tables and stored runs whose right answers are known."""

from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from trajframe.store.files import TRAIN_FOLDER
from trajframe.store.metrics_log import append_metrics

CARTPOLE = Path(__file__).parents[2] / "data" / "cartpole"


def counting(lengths, *, run="a", endings=None, rewards=None):
    """Episodes in which row t has state [t, -t] and action t, counted over the table, and by default reward 1."""
    endings = endings or ["terminated"] * len(lengths)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    row, is_last = np.arange(len(step)), step == np.repeat(lengths, lengths) - 1
    terminated, truncated = (is_last & (np.array(endings)[episode] == kind) for kind in ("terminated", "truncated"))
    return pl.DataFrame(
        {
            "run": [run] * len(row),
            "episode": episode,
            "step": step,
            "state": np.stack([row, -row], 1).astype(np.float32),
            "action": row,
            "reward": np.ones(len(row)) if rewards is None else np.asarray(rewards, float)[episode],
            "done": terminated | truncated,
            "terminated": terminated,
            "truncated": truncated,
            "global_step": row,
        }
    )


def earning(returns, **columns):
    """One-step episodes with these returns."""
    steps = counting([1] * len(returns), rewards=returns)
    return steps.with_columns(**{name: pl.lit(value) for name, value in columns.items()})


def store(steps, out, name, *, metrics=(), **info):
    tj.write(steps, out, name=name, info=tj.RunInfo(**info))
    if metrics:
        (out / name / TRAIN_FOLDER).mkdir()
    for row in metrics:
        append_metrics(out / name, row)
    return out / name
