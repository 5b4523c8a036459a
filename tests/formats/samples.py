"""One small table, to be saved in many ways."""

import warnings

import polars as pl
import pytest

import trajframe as tj

CLEAN = """episode,step,state_0,state_1,action,reward,done,note
0,0,0.5,1.25,1,1.5,false,a b
0,1,0.25,-2.5,0,-1234.5,false,café
0,2,0.0,1.0,1,3.0,true,x
1,0,0.125,3.0,1,2.0,false,y
1,1,0.75,4.5,1,0.25,true,z
"""
CORE = ["episode", "step", "state", "action", "reward", "done", "terminated", "truncated"]
EXPECTED = pl.DataFrame(
    {
        "episode": [0, 0, 0, 1, 1],
        "step": pl.Series([0, 1, 2, 0, 1], dtype=pl.Int32),
        "state": pl.Series([[0.5, 1.25], [0.25, -2.5], [0, 1], [0.125, 3], [0.75, 4.5]], dtype=pl.Array(pl.Float64, 2)),
        "action": [1, 0, 1, 1, 1],
        "reward": [1.5, -1234.5, 3, 2, 0.25],
        "done": [False, False, True, False, True],
        "terminated": [False, False, True, False, True],
        "truncated": [False] * 5,
        "note": ["a b", "café", "x", "y", "z"],
    },
    strict=False,
)
quiet = pytest.mark.filterwarnings("ignore::trajframe.TrajframeNote")


def read_text(folder, text, name="log.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tj.read(folder / name, **options)


def shape_of(steps):
    return tj.episodes(steps).select("length", "ending").rows()


def said(work):
    """The result of `work`, and the notes and warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, [str(warning.message) for warning in caught]
