"""A single-file PyTorch PPO with normalising wrappers, recorded by trajframe.

The lines marked `# recording` are all that trajframe adds. The run keeps the environment's own states and rewards, and
the loop's advantages can be computed again from it. Needs torch.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import vector as wrappers
from torch import nn

import trajframe as tj

GAMMA, LAM, CLIP, EPOCHS, MINIBATCHES = 0.99, 0.95, 0.2, 10, 8


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class ActorCritic(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mean, self.critic = network(inputs, outputs), network(inputs, 1)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def policy(self, states: torch.Tensor) -> torch.distributions.Distribution:
        return torch.distributions.Independent(torch.distributions.Normal(self.mean(states), self.log_std.exp()), 1)

    def value(self, states: torch.Tensor) -> torch.Tensor:
        return self.critic(states).squeeze(-1)


def tensor(values: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.float32)


def train(out: Path | str, iterations: int = 30, lanes: int = 8, ticks: int = 256) -> tuple[Path, np.ndarray]:
    """Returns the run's folder, and the loop's own advantages in the order of its steps."""
    torch.manual_seed(0)
    bare = gym.make_vec("Pendulum-v1", lanes, "sync")
    recorder = tj.Recorder(bare, out, gamma=GAMMA, reward_column="scaled_reward", algo="ppo")  # recording
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(recorder)), gamma=GAMMA)
    agent = ActorCritic(envs.single_observation_space.shape[0], envs.single_action_space.shape[0])
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
    state, has_ended, own_advantages = tensor(envs.reset(seed=0)[0]), np.zeros(lanes, bool), []

    for iteration in range(iterations):
        rows = []
        with torch.no_grad():
            for _ in range(ticks):
                policy, value = agent.policy(state), agent.value(state)
                action = policy.sample()
                logprob = policy.log_prob(action)
                recorder.annotate(action=action, logprob=logprob, value=value, iteration=iteration)  # recording
                next_state, reward, terminated, truncated, _ = envs.step(action.numpy())
                next_value = agent.value(tensor(next_state))
                recorder.annotate_last(scaled_reward=reward, final_value=next_value)  # recording

                # After an episode's end, this vector environment spends one step on the reset.
                is_real, has_ended = tensor(~has_ended), terminated | truncated
                td_error = tensor(reward) + GAMMA * tensor(~terminated) * next_value - value
                rows.append((state, action, logprob, value, td_error, tensor(~has_ended), is_real))
                state = tensor(next_state)

        states, actions, logprobs, values, td_errors, goes_on, is_real = map(torch.stack, zip(*rows, strict=True))
        advantages, later = torch.zeros_like(values), 0
        for tick in reversed(range(ticks)):
            advantages[tick] = later = td_errors[tick] + GAMMA * LAM * goes_on[tick] * later
        batch = [column[is_real.bool()] for column in (states, actions, logprobs, advantages, advantages + values)]
        own_advantages.append(batch[3].numpy())
        recorder.log(**update(agent, optimizer, batch))  # recording

    envs.close()
    return recorder.path, np.concatenate(own_advantages)


def update(agent: ActorCritic, optimizer: torch.optim.Optimizer, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            states, actions, old_logprobs, advantages, targets = (column[rows] for column in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            policy = agent.policy(states)
            log_ratio = policy.log_prob(actions) - old_logprobs
            ratio = log_ratio.exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            optimizer.zero_grad()
            (0.5 * (agent.value(states) - targets).square().mean() - gain).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    return {"kl": (ratio - 1 - log_ratio).mean(), "entropy": policy.entropy().mean()}


if __name__ == "__main__":
    run, own = train("runs")
    steps = tj.read(run).with_columns(tj.gae(GAMMA, LAM, reward="scaled_reward")).sort("global_step")
    print(f"{run}: the table's advantages are within {np.abs(steps['advantage'].to_numpy() - own).max():.1e} of ours.")
    print(tj.metrics(run).tail(3))
