"""What storing every step adds to the time of examples/jax_ppo.py, once it is compiled. Needs jax, optax and gymnax."""

import jax

from benchmarks.harness import in_turns, report, scratch
from benchmarks.writer import seconds
from examples import jax_ppo

ITERATIONS, LANES, TICKS = 100, 64, 128  # the example's own


def main() -> None:
    def train_only() -> None:
        jax.block_until_ready([advantages for _, advantages, _ in jax_ppo.ppo(ITERATIONS, LANES, TICKS)])

    with scratch() as out:

        def train_and_store() -> None:
            jax_ppo.train(out, ITERATIONS, LANES, TICKS)

        train_and_store()  # compiles
        bare, stored = in_turns(lambda: seconds(train_only), lambda: seconds(train_and_store))
    label = f"JAX PPO, hidden layers {jax_ppo.HIDDEN}, {LANES} lanes × {TICKS} ticks"
    report(f"{label}, storing nothing", ITERATIONS * LANES * TICKS / bare, "steps/s")
    report("  time that tj.Writer adds", 100 * (stored / bare - 1), "%")


if __name__ == "__main__":
    main()
