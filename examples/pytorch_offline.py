"""Offline RL in PyTorch from stored runs: conservative Q-learning for discrete actions (arXiv 2006.04779).

It learns from the sample CartPole runs, which hold every step of six learners, good and bad. Needs torch.
"""

import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trajframe as tj

DATA = Path(__file__).parents[1] / "data" / "cartpole"
GAMMA, CONSERVATISM, TARGET_EVERY, BATCH, ACTIONS = 0.99, 1.0, 100, 256, 2


def train(source: Path | str, updates: int = 3000) -> Callable[[np.ndarray], int]:
    """Returns the greedy policy, as a function from a state to an action."""
    torch.manual_seed(0)
    sampler = tj.Sampler(source, ["state", "action", "reward", "terminated", "next_state"], seed=0)
    stats = tj.column_stats(source, ["state"])
    mean, std = (torch.tensor(stats[name].to_list()) for name in ("mean", "std"))

    q = nn.Sequential(nn.Linear(len(mean), 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ACTIONS))
    target_q, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)

    for update in range(updates):
        batch = {name: torch.from_numpy(values) for name, values in sampler.sample(BATCH).items()}
        with torch.no_grad():
            # A time-out is no termination, so its final state is valued like any other.
            ahead = target_q((batch["next_state"] - mean) / std).amax(1) * ~batch["terminated"]
            target = batch["reward"].float() + GAMMA * ahead
        values = q((batch["state"] - mean) / std)
        taken = values.gather(1, batch["action"][:, None]).squeeze(1)
        # The second term holds down the values of actions that the data does not show.
        loss = nn.functional.huber_loss(taken, target) + CONSERVATISM * (values.logsumexp(1) - taken).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (update + 1) % TARGET_EVERY == 0:
            target_q.load_state_dict(q.state_dict())

    @torch.no_grad()
    def policy(state: np.ndarray) -> int:
        return int(q((torch.tensor(state) - mean) / std).argmax())

    return policy


if __name__ == "__main__":
    stored = tj.episodes(tj.scan(DATA)).filter("complete").collect()["episode_return"].mean()
    learnt = tj.evaluate(train(DATA), "CartPole-v1", n_episodes=20)["mean_return"]
    print(f"The stored episodes' mean return is {stored:.0f}, and the learnt policy's is {learnt:.0f}.")
