"""The estimators' speed: on 10M stored CartPole steps in three row orders, on 2,048 of them, and on arrays."""

from functools import partial

import jax
import numpy as np
import polars as pl
import rlax

import trajframe as tj
from benchmarks.harness import best_seconds, in_turns, report, scratch

GAMMA, LAM = 0.99, 0.95
ROWS = 10_000_000


def rlax_gae(reward, discount, values):
    return rlax.truncated_generalized_advantage_estimation(reward, discount, LAM, values)


def jitted(function, *arrays):
    """Compiled, with the inputs already on the device and in the form that rlax takes."""
    compiled, inputs = jax.jit(function), [jax.device_put(array) for array in arrays]
    return lambda: compiled(*inputs).block_until_ready()


def seconds(*works, repeats):
    return in_turns(*(partial(best_seconds, work, repeats) for work in works))


def on_a_table() -> None:
    with scratch() as out:
        tj.collect("CartPole-v1", n_steps=ROWS, out=out)
        steps = tj.read(out).drop("state", "final_state")
    reward, value, done = (steps[name].to_numpy() for name in ("reward", "value", "done"))
    discount = (GAMMA * ~done).astype(np.float32)
    gae = partial(steps.select, tj.gae(GAMMA, LAM))
    ours, add, peer = seconds(
        gae,
        lambda: np.add(reward, value),
        jitted(rlax_gae, reward.astype(np.float32), discount, np.append(value, np.float32(0))),
        repeats=3,
    )
    report(f"tj.gae, {len(steps):,} stored rows in memory, checks included", 1e9 * ours / len(steps), "ns a row")
    report("  speed over jitted rlax", peer / ours, "×")
    report("  time over np.add(reward, value)", ours / add, "×")

    interleaved, shuffled = steps.sort("global_step"), steps.sample(fraction=1, shuffle=True, seed=0)
    off_policy = steps.with_columns(target_logprob=pl.col("logprob") * 1.1)
    for what, table, estimator in [
        ("interleaved by global_step", interleaved, tj.gae(GAMMA, LAM)),
        ("shuffled", shuffled, tj.gae(GAMMA, LAM)),
        ("nstep_returns(5)", steps, tj.nstep_returns(5, GAMMA)),
        ("vtrace", off_policy, tj.vtrace(GAMMA)),
        ("eight discounts", steps, tj.gae(tj.discount_grid(8, GAMMA), LAM)),
    ]:
        usual, other = seconds(gae, partial(table.select, estimator), repeats=1)
        report(f"  {what}, time over tj.gae in order", other / usual, "×")

    few = steps.filter(pl.col("episode") <= steps["episode"][2048]).rechunk()
    (small,) = seconds(lambda: few.select(tj.gae(GAMMA, LAM)), repeats=200)
    report(f"tj.gae, {len(few):,} rows", 1e3 * small, "ms")


def on_arrays(steps: int = 2048, lanes: int = 512) -> None:
    rng = np.random.default_rng(0)
    reward, values = rng.normal(size=(steps, lanes)).astype(np.float32), rng.random((steps + 1, lanes), np.float32)
    terminated, truncated = rng.random((2, steps, lanes)) < 0.01
    ends = {"next_value": values[1:], "terminated": terminated, "truncated": truncated}
    inputs = reward, (GAMMA * ~(terminated | truncated)).astype(np.float32), values
    ours, *layouts = seconds(
        partial(tj.arrays.gae, reward, values[:-1], gamma=GAMMA, lam=LAM, **ends),
        jitted(jax.vmap(rlax_gae, in_axes=1, out_axes=1), *inputs),
        jitted(jax.vmap(rlax_gae), *(np.ascontiguousarray(array.T) for array in inputs)),
        repeats=20,
    )
    report(f"tj.arrays.gae, [{steps}, {lanes}] float32", 1e9 * ours / reward.size, "ns a row")
    report("  speed over jitted rlax in its best layout", min(layouts) / ours, "×")


if __name__ == "__main__":
    on_a_table()
    on_arrays()
