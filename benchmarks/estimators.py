"""The speed of GAE: on a stored table of 10M CartPole steps, with eight discounts, and on [2048, 512] arrays."""

from functools import partial

import jax
import numpy as np
import rlax

import trajframe as tj
from benchmarks.harness import best_seconds, report, scratch

GAMMA, LAM = 0.99, 0.95
ROWS = 10_000_000


def rlax_gae(reward, discount, values):
    return rlax.truncated_generalized_advantage_estimation(reward, discount, LAM, values)


def jitted_seconds(function, *arrays):
    """Compiled, with the inputs already on the device and in the form that rlax takes."""
    jitted, inputs = jax.jit(function), [jax.device_put(array) for array in arrays]
    return best_seconds(lambda: jitted(*inputs).block_until_ready())


def on_a_table() -> None:
    with scratch() as out:
        steps = tj.collect("CartPole-v1", n_steps=ROWS, out=out).collect()
    reward, value, done = (steps[name].to_numpy() for name in ("reward", "value", "done"))
    ours = best_seconds(lambda: steps.select(tj.gae(GAMMA, LAM)), 15)
    add = best_seconds(lambda: np.add(reward, value), 15)
    eight = best_seconds(lambda: steps.select(tj.gae(tj.discount_grid(8, GAMMA), LAM)))
    discount = (GAMMA * ~done).astype(np.float32)
    peer = jitted_seconds(rlax_gae, reward.astype(np.float32), discount, np.append(value, np.float32(0)))
    report(f"tj.gae, {len(steps):,} stored rows in memory, checks included", 1e9 * ours / len(steps), "ns a row")
    report("  speed over jitted rlax", peer / ours, "×", at_least=3)
    report("  time over np.add(reward, value)", ours / add, "×", at_most=3)
    report("  eight discounts, time over one", eight / ours, "×", at_most=4)


def on_arrays(steps: int = 2048, lanes: int = 512) -> None:
    rng = np.random.default_rng(0)
    reward, values = rng.normal(size=(steps, lanes)).astype(np.float32), rng.random((steps + 1, lanes), np.float32)
    terminated, truncated = rng.random((2, steps, lanes)) < 0.01
    ends = {"next_value": values[1:], "terminated": terminated, "truncated": truncated}
    ours = best_seconds(partial(tj.arrays.gae, reward, values[:-1], gamma=GAMMA, lam=LAM, **ends), 50)
    inputs = reward, (GAMMA * ~(terminated | truncated)).astype(np.float32), values
    layouts = [
        jitted_seconds(jax.vmap(rlax_gae, in_axes=1, out_axes=1), *inputs),
        jitted_seconds(jax.vmap(rlax_gae), *(np.ascontiguousarray(array.T) for array in inputs)),
    ]
    report(f"tj.arrays.gae, [{steps}, {lanes}] float32", 1e9 * ours / reward.size, "ns a row")
    report("  speed over jitted rlax in its best layout", min(layouts) / ours, "×", at_least=1.5)


if __name__ == "__main__":
    on_a_table()
    on_arrays()
