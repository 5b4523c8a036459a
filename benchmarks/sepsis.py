"""How often `estimate`'s intervals hold the truth on ICU-Sepsis, where a linear solve gives any policy's value.

python -m benchmarks.sepsis [--seeds N]

It needs only the package's matrices: pip install --no-deps icu-sepsis
"""

import argparse
import importlib.util
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

import trajframe as tj

METHODS = ("fqe", "is", "wis", "dr")
EPISODES = (1000, 5000)
TIME_LIMIT = 500
# The patients' states come first, and then the three terminal ones.
LIVING, SURVIVAL = 713, 714
# The tests behind `reliable` were chosen on seeds below this one, and on other policies than `Sepsis.targets`.
FIRST_SEED, SEEDS = 1000, 8
# Fitting Q takes most of the time, so fqe and dr get only one in so many data sets.
FITTED_EVERY = 4


class Sepsis:
    """A policy is an array of each action's probability in each state. Survival earns 1, and γ is 1."""

    def __init__(self) -> None:
        if (package := importlib.util.find_spec("icu_sepsis")) is None:
            raise SystemExit("ICU-Sepsis is not installed: pip install --no-deps icu-sepsis")
        with np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz") as matrices:
            self.moves, self.starts = matrices["tx_mat"][:LIVING], matrices["d_0"][:LIVING]
            self.clinicians = matrices["expert_policy"][:LIVING]
        self.uniform = np.full_like(self.clinicians, 1 / self.clinicians.shape[1])
        self._cumulative_moves = self.moves.cumsum(axis=2)

    def state_values(self, policy: np.ndarray) -> np.ndarray:
        moves = (policy[:, None] @ self.moves)[:, 0]
        return np.linalg.solve(np.eye(LIVING) - moves[:, :LIVING], moves[:, SURVIVAL])

    def value(self, policy: np.ndarray) -> float:
        return float(self.starts @ self.state_values(policy))

    def q(self, policy: np.ndarray) -> np.ndarray:
        return self.moves[..., SURVIVAL] + self.moves[..., :LIVING] @ self.state_values(policy)

    def optimal(self) -> np.ndarray:
        policy = self.clinicians
        for _ in range(10):
            policy = greedy(self.q(policy))
        return policy

    def behaviors(self) -> dict[str, np.ndarray]:
        return {"clinicians": self.clinicians, "exploring": mixed(self.clinicians, self.uniform, 0.3)}

    def targets(self, acting: np.ndarray) -> dict[str, np.ndarray]:
        best, worst = self.optimal(), greedy(-self.q(acting))
        return {
            "acting": acting,
            **{f"{share:.0%} optimal": mixed(acting, best, share) for share in (0.03, 0.15, 0.4, 1)},
            **{f"{share:.0%} worst": mixed(acting, worst, share) for share in (0.03, 0.15)},
            **{f"{share:.0%} random": mixed(acting, self.uniform, share) for share in (0.15, 1)},
            **{f"power {power}": normalized(acting**power) for power in (0.85, 1.3)},
            "likeliest": greedy(acting),
        }

    def simulate(self, policy: np.ndarray, episodes: int, seed: int) -> pl.DataFrame:
        rng, ticks = np.random.default_rng([seed, episodes]), []
        episode, state = np.arange(episodes), rng.choice(LIVING, episodes, p=self.starts)
        while len(episode) and len(ticks) < TIME_LIMIT:
            action = draw(rng, policy[state].cumsum(axis=1))
            following = draw(rng, self._cumulative_moves[state, action])
            has_ended = following >= LIVING
            ticks.append(
                {
                    "episode": episode,
                    "step": np.full(len(state), len(ticks)),
                    "state": state,
                    "action": action,
                    "reward": (following == SURVIVAL).astype(float),
                    "logprob": np.log(policy[state, action]),
                    "terminated": has_ended,
                    "truncated": ~has_ended & (len(ticks) == TIME_LIMIT - 1),
                }
            )
            episode, state = episode[~has_ended], following[~has_ended]
        return pl.DataFrame({name: np.concatenate([tick[name] for tick in ticks]) for name in ticks[0]})


def greedy(scores: np.ndarray) -> np.ndarray:
    return np.eye(scores.shape[1])[scores.argmax(axis=1)]


def mixed(policy: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * policy + share * other


def normalized(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True)


def draw(rng: np.random.Generator, cumulative: np.ndarray) -> np.ndarray:
    return (rng.random((len(cumulative), 1)) * cumulative[:, -1:] >= cumulative).sum(axis=1)


def agent(policy: np.ndarray) -> tj.Agent:
    with np.errstate(divide="ignore"):
        logprobs = np.log(policy)
    return tj.Agent(
        lambda states, rng: draw(rng, policy[states].cumsum(axis=1)),
        logprob=lambda states, actions: logprobs[states, actions],
    )


def trials(seeds: Iterable[int]) -> Iterator[pl.DataFrame]:
    """`estimate`'s rows for each acting policy, number of episodes and seed, with the `truth`."""
    task, seeds = Sepsis(), list(seeds)
    for name, acting in task.behaviors().items():
        targets = task.targets(acting)
        truth = {target: task.value(policy) for target, policy in targets.items()}
        agents = {target: agent(policy) for target, policy in targets.items()}
        for episodes in EPISODES:
            for seed in seeds:
                steps = task.simulate(acting, episodes, seed)
                methods = ("is", "wis") if seed % FITTED_EVERY else METHODS
                with warnings.catch_warnings(action="ignore", category=tj.TrajframeWarning):
                    rows = tj.estimate(steps, agents, gamma=1, horizon=TIME_LIMIT, method=methods)
                labels = {"data": pl.lit(name), "episodes": episodes, "seed": seed}
                yield rows.with_columns(**labels, truth=pl.col("policy").replace_strict(truth))


def summary(rows: pl.DataFrame) -> pl.DataFrame:
    """For each method and number of episodes: the shares that are reliable, and how the reliable rows did."""
    reliable, holds = pl.col("reliable"), pl.col("truth").is_between("low", "high").fill_null(False)
    return rows.group_by("method", "episodes", maintain_order=True).agg(
        rows=pl.len(),
        reliable=reliable.mean(),
        acting_reliable=reliable.filter(policy="acting").mean(),
        coverage=holds.filter(reliable).mean(),
        width=(pl.col("high") - pl.col("low")).filter(reliable).median(),
        worst_error=(pl.col("estimate") - pl.col("truth")).abs().filter(reliable).max(),
        doubted_coverage=holds.filter(~reliable).mean(),
    )


def print_table(seeds: int = SEEDS) -> None:
    table = summary(pl.concat(trials(range(FIRST_SEED, FIRST_SEED + seeds))))
    style = {"tbl_formatting": "MARKDOWN", "tbl_hide_column_data_types": True, "tbl_hide_dataframe_shape": True}
    with pl.Config(**style, tbl_cols=-1, tbl_rows=-1, tbl_width_chars=200, float_precision=3):
        print(table.rename(lambda name: name.replace("_", " ")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="data sets for each acting policy and size")
    print_table(parser.parse_args().seeds)
