"""The estimators against rlax, Tianshou, TorchRL and SB3 on shared random inputs, truncation included.

Each peer is compared with both `tj.arrays` and the expressions. The exit status is 1 if any differs by over 1e-4.
"""

import sys
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import polars as pl
import rlax
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from tianshou.algorithm import Algorithm
from tianshou.data import Batch, ReplayBuffer
from torchrl.objectives.value import functional as torchrl

import trajframe as tj
from benchmarks.harness import report

GAMMA, LAM, N, RHO_MAX, STEPS = 0.99, 0.95, 5, 1.5, 600


def shared_inputs() -> SimpleNamespace:
    """One lane of about a dozen episodes, of which half are truncated, and the last is unfinished."""
    rng = np.random.default_rng(0)
    reward, value, final, log_ratio = rng.normal(size=(4, STEPS)).astype(np.float32)
    terminated, truncated = rng.random((2, STEPS)) < 0.01
    done = terminated | truncated
    last = done | (np.arange(STEPS) == STEPS - 1)
    next_value = np.where(last, final, np.roll(value, -1))
    assert (truncated & ~terminated).any() and terminated.any()
    flags = {"terminated": terminated, "truncated": truncated, "done": done, "last": last}
    return SimpleNamespace(reward=reward, value=value, next_value=next_value, log_ratio=log_ratio / 2, **flags)


def ours(x: SimpleNamespace) -> dict[str, np.ndarray]:
    """For each estimator, the result on arrays and the result on a table."""
    ends = {"terminated": x.terminated, "truncated": x.truncated, "gamma": GAMMA}
    rest = ends | {"next_value": x.next_value}
    steps = pl.DataFrame(vars(x)).with_columns(final_value=pl.when("last").then("next_value"), logprob=0.0)
    pairs = {
        "gae": (tj.arrays.gae(x.reward, x.value, lam=LAM, **rest), tj.gae(GAMMA, LAM)),
        "lambda_returns": (tj.arrays.lambda_returns(x.reward, x.value, lam=LAM, **rest), tj.lambda_returns(GAMMA, LAM)),
        "td_error": (tj.arrays.td_error(x.reward, x.value, **rest), tj.td_error(GAMMA)),
        "returns": (tj.arrays.returns(x.reward, **ends), tj.returns(GAMMA)),
        "bootstrapped returns": (tj.arrays.returns(x.reward, **rest), tj.returns(GAMMA, bootstrap=True)),
        "nstep_returns": (tj.arrays.nstep_returns(x.reward, n=N, **rest), tj.nstep_returns(N, GAMMA)),
    }
    for lam in (1.0, LAM):
        both = tj.arrays.vtrace(x.reward, x.value, log_ratio=x.log_ratio, lam=lam, rho_max=RHO_MAX, **rest)
        column = tj.vtrace(GAMMA, target_logprob="log_ratio", lam=lam, rho_max=RHO_MAX).struct
        pairs |= {f"vtrace {name}, λ {lam}": (array, column.field(name)) for name, array in both._asdict().items()}
    return {name: np.stack([array, steps.select(column).to_series()]) for name, (array, column) in pairs.items()}


def from_rlax(x: SimpleNamespace) -> dict[str, np.ndarray]:
    """rlax has no truncation flag, so it is given an episode at a time, padded so that it compiles once."""

    @jax.jit
    def estimate(reward, discount, value, next_value, ratio):
        results = {
            "gae": rlax.truncated_generalized_advantage_estimation(
                reward, discount, LAM, jax.numpy.append(value, next_value[-1])
            ),
            "lambda_returns": rlax.lambda_returns(reward, discount, next_value, LAM),
            "td_error": jax.vmap(rlax.td_learning)(value, reward, discount, next_value),
            "bootstrapped returns": rlax.discounted_returns(reward, discount, next_value[-1]),
            "nstep_returns": rlax.n_step_bootstrapped_returns(reward, discount, next_value, N),
        }
        for lam in (1.0, LAM):
            found = rlax.vtrace_td_error_and_advantage(
                value, next_value, reward, discount, ratio, lam, RHO_MAX, RHO_MAX
            )
            results[f"vtrace value_target, λ {lam}"] = found.errors + value
            results[f"vtrace advantage, λ {lam}"] = found.pg_advantage
        return results

    columns = np.stack([x.reward, GAMMA * ~x.terminated, x.value, x.next_value, np.exp(x.log_ratio)])
    episodes = np.split(columns, np.flatnonzero(x.last)[:-1] + 1, axis=1)
    found = [estimate(*np.pad(own, ((0, 0), (STEPS - own.shape[1], 0)))) for own in episodes]
    return {
        name: np.concatenate(
            [np.asarray(each[name])[-own.shape[1] :] for each, own in zip(found, episodes, strict=True)]
        )
        for name in found[0]
    }


def from_tianshou(x: SimpleNamespace) -> dict[str, np.ndarray]:
    buffer = ReplayBuffer(STEPS)
    for t in range(STEPS):
        buffer.add(Batch(obs=t, act=0, rew=x.reward[t], terminated=x.terminated[t], truncated=x.truncated[t]))
    batch, rows = buffer.sample(0)
    targets, advantage = Algorithm.compute_episodic_return(batch, buffer, rows, x.next_value, x.value, GAMMA, LAM)
    nstep = Algorithm.compute_nstep_return(batch, buffer, rows, lambda _, at: torch.tensor(x.next_value[at]), GAMMA, N)
    return {"gae": advantage, "lambda_returns": targets, "nstep_returns": nstep.returns.numpy()}


def from_torchrl(x: SimpleNamespace) -> dict[str, np.ndarray]:
    t = SimpleNamespace(**{name: torch.tensor(array)[:, None] for name, array in vars(x).items()})
    rest = t.next_value, t.reward, t.done, t.terminated
    advantage, target = torchrl.vtrace_advantage_estimate(GAMMA, t.log_ratio, 0 * t.log_ratio, t.value, *rest, RHO_MAX)
    results = {
        "gae": torchrl.generalized_advantage_estimate(GAMMA, LAM, t.value, *rest)[0],
        "lambda_returns": torchrl.td_lambda_return_estimate(GAMMA, LAM, *rest),
        "td_error": torchrl.td0_advantage_estimate(GAMMA, t.value, *rest),
        "returns": torchrl.reward2go(t.reward, t.last, GAMMA),
        "vtrace value_target, λ 1.0": target,
        "vtrace advantage, λ 1.0": advantage,
    }
    return {name: result.numpy() for name, result in results.items()}


def from_sb3(x: SimpleNamespace) -> dict[str, np.ndarray]:
    space = gymnasium.spaces.Discrete(2)
    buffer = RolloutBuffer(STEPS, space, space, "cpu", gae_lambda=LAM, gamma=GAMMA)
    # SB3's collector adds γ·V to the reward of a time-out.
    buffer.rewards[:, 0] = x.reward + GAMMA * x.next_value * (x.truncated & ~x.terminated)
    buffer.values[:, 0], buffer.episode_starts[1:, 0] = x.value, x.done[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(x.next_value[-1:]), x.done[-1:])
    return {"gae": buffer.advantages, "lambda_returns": buffer.returns}


def main() -> None:
    x = shared_inputs()
    expected, worst = ours(x), 0.0
    for peer, estimate in {
        "rlax": from_rlax,
        "Tianshou": from_tianshou,
        "TorchRL": from_torchrl,
        "SB3": from_sb3,
    }.items():
        for name, found in estimate(x).items():
            difference = np.abs(expected[name] - found.reshape(STEPS)).max()
            report(f"{peer}: {name}, largest difference", 1e6 * difference, "× 1e-6")
            worst = np.maximum(worst, difference)
    sys.exit(not worst <= 1e-4)


if __name__ == "__main__":
    main()
