"""Fitted Q evaluation of six checkpoints from 100,000 steps of a middling one, beside their true values.

python -m benchmarks.off_policy [--seed N] [--keep DIR] [--d3rlpy PYTHON] [ENV ...]

PYTHON is the interpreter of an environment that has d3rlpy, whose FQE then gets the same steps and policies. It takes
over a minute for each policy.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj
from benchmarks.harness import report, scratch
from trajframe.store.checkpoints import checkpoint_path, kept_checkpoints

GAMMA = 0.99
TRAINING_STEPS = {"CartPole-v1": 60_000, "Acrobot-v1": 100_000, "Pendulum-v1": 200_000}
# CartPole is vectorised, and its intervals are far narrower than the error of 500 episodes.
TRUE_EPISODES = {"CartPole-v1": 10_000, "Acrobot-v1": 500, "Pendulum-v1": 500}


def true_value(env: str, policy: tj.Policy, episodes: int) -> tuple[float, float]:
    """The mean discounted return of fresh episodes, and its standard error."""
    steps = tj.collect(env, policy, n_episodes=episodes, seed=1000, workers=1)
    returns = steps.group_by("episode").agg((pl.col("reward") * GAMMA ** pl.col("step")).sum())["reward"]
    return returns.mean(), returns.std() / episodes**0.5


def prepare(env: str, seed: int, folder: Path) -> None:
    """Keep the first and last checkpoints, and the four nearest to evenly spaced values between them."""
    run = tj.train(env, n_steps=TRAINING_STEPS[env], seed=seed, out=folder, checkpoint_every=1, workers=1)
    kept = list(kept_checkpoints(checkpoint_path(run)))
    iterations = np.unique(np.geomspace(1, kept[-1] + 1, 24).round().astype(int) - 1)
    policies = [tj.Policy.load(run, iteration=int(each)) for each in iterations]
    rough = np.array([true_value(env, policy, 32)[0] for policy in policies])
    chosen = [0, len(rough) - 1]
    for level in np.linspace(rough[0], rough[-1], 6)[1:-1]:
        chosen.insert(-1, min(set(range(len(rough))) - set(chosen), key=lambda each: abs(rough[each] - level)))
    middling = policies[np.abs(rough - (rough[0] + rough[-1]) / 2).argmin()]
    tj.collect(env, middling, n_steps=100_000, seed=seed + 100, out=folder, name="steps", workers=1)
    for number, each in enumerate(chosen):
        policies[each].save(folder / f"policy-{number}.npz")
    values = [true_value(env, policies[each], TRUE_EPISODES[env]) for each in chosen]
    (folder / "values.json").write_text(json.dumps(values))


def d3rlpy_estimates(python: str, folder: Path, policies: list[tj.Policy]) -> dict[str, list[float]]:
    """Its FQE is of a policy's one `predict`ed action. Ours sample, so the peer is given a sampler to call."""
    steps = tj.read(folder / "steps")
    arrays = {name: steps[name].to_numpy() for name in ("state", "action", "reward", "terminated", "truncated")}
    for number, policy in enumerate(policies):
        parts = {
            "mean": policy.normalizer.mean,
            "inverse_std": policy.normalizer.inverse_std,
            "log_std": policy.log_std,
        }
        for depth, (weight, bias) in enumerate(policy.network.layers):
            parts |= {f"weight{depth}": weight, f"bias{depth}": bias}
        arrays |= {f"{number}.{name}": values for name, values in parts.items()}
    np.savez(folder / "peer.npz", bound=getattr(policies[0].action_space, "high", 0), **arrays)
    command = [python, Path(__file__).with_name("off_policy_peer.py"), folder / "peer.npz", str(GAMMA)]
    # Threads only slow products this small, and their spinning would count as the peer's time.
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder, env=one_thread)
    return json.loads(result.stdout.splitlines()[-1])


def judge(who: str, estimates: list[float], seconds: float, truth: list[float]) -> None:
    print(f"{who}: {np.round(estimates, 1)}")
    ranks = pl.select(pl.corr(pl.Series(estimates), pl.Series(truth), method="spearman")).item()
    error = 100 * np.abs(np.subtract(estimates, truth)).mean() / np.ptp(truth)
    report(f"{who}, rank correlation", ranks, "")
    report(f"{who}, mean error", error, "% of the range")
    report(f"{who}, processor time a policy", seconds, "s")


def print_coverage(env: str, table: pl.DataFrame, truth: np.ndarray, errors: np.ndarray) -> None:
    """The true values have `errors` of their own, so even exact intervals would hold too few of them as they stand."""
    estimate, low, high = (table[name].to_numpy() for name in ("estimate", "low", "high"))
    gap, reach = np.abs(truth - estimate), np.where(truth > estimate, high - estimate, estimate - low)
    held, within_error = (np.sum(gap <= np.hypot(reach, each) + 1e-9) for each in (0, 1.96 * errors))
    print(f"{env}: {held} intervals hold the true value, {within_error} allowing for its error")
    print(f"{env}: {table['reliable'].sum()} rows are reliable, and the widths are {np.round(high - low, 1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TRAINING_STEPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs for another time")
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    parser.add_argument("--d3rlpy-every", type=int, default=1, metavar="N", help="give it only every Nth policy")
    given = parser.parse_args()
    with scratch() as temporary:
        for env in given.envs:
            folder = (given.keep or Path(temporary)).resolve() / f"{env}-s{given.seed}"
            if not (folder / "values.json").exists():
                prepare(env, given.seed, folder)
            truth, errors = np.transpose(json.loads((folder / "values.json").read_text()))
            policies = [tj.Policy.load(folder / f"policy-{number}.npz") for number in range(len(truth))]
            print(f"{env}, true values: {np.round(truth, 1)}")
            start = time.process_time()
            table = tj.estimate(folder / "steps", policies, gamma=GAMMA)
            judge(env, table["estimate"].to_list(), (time.process_time() - start) / len(truth), truth)
            print_coverage(env, table, truth, errors)
            if given.d3rlpy:
                peer = d3rlpy_estimates(given.d3rlpy, folder, policies[:: given.d3rlpy_every])
                truth = truth[:: given.d3rlpy_every]
                judge(f"{env}, d3rlpy", peer["estimates"], np.mean(peer["seconds"]), truth)


if __name__ == "__main__":
    main()
