"""d3rlpy's FQE on the steps and policies that `benchmarks.off_policy` saved. It runs in d3rlpy's own environment.

The defaults (a rate of 1e-4, and 100 updates a round) need several times as many updates to carry a reward back over
hundreds of steps. These settings match one of trajframe's networks: its size, batch, updates and rounds.
"""

import json
import sys
import time
from functools import partial
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

UPDATES = 8000


def sample(arrays: dict[str, np.ndarray], number: int, states: np.ndarray) -> np.ndarray:
    """An action of that policy for each state. Box actions are clipped, and run from −1 to 1."""
    x = np.clip((states - arrays[f"{number}.mean"]) * arrays[f"{number}.inverse_std"], -10, 10)
    for depth in range(3):
        x = (np.tanh(x) if depth else x) @ arrays[f"{number}.weight{depth}"] + arrays[f"{number}.bias{depth}"]
    if not len(log_std := arrays[f"{number}.log_std"]):
        return (x + RNG.gumbel(size=x.shape)).argmax(axis=1)
    return np.clip(x + np.exp(log_std) * RNG.normal(size=x.shape), -1, 1).astype(np.float32)


def estimate(arrays: dict[str, np.ndarray], number: int, gamma: float) -> float:
    states, is_box = arrays["state"], arrays["action"].ndim == 2
    actions = np.clip(arrays["action"] / arrays["bound"], -1, 1).astype(np.float32) if is_box else arrays["action"]
    timeouts = arrays["truncated"] & ~arrays["terminated"]
    dataset = d3rlpy.dataset.MDPDataset(states, actions, arrays["reward"], arrays["terminated"], timeouts)
    mean, std, act = states.mean(axis=0), states.std(axis=0) + 1e-3, partial(sample, arrays, number)
    policy = SimpleNamespace(predict_best_action=lambda x: torch.as_tensor(act(x.numpy() * std + mean)))
    config = d3rlpy.ope.FQEConfig(
        learning_rate=3e-3,
        batch_size=256,
        gamma=gamma,
        target_update_interval=20,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(mean, std, eps=0),
    )
    fqe = (d3rlpy.ope.FQE if is_box else d3rlpy.ope.DiscreteFQE)(SimpleNamespace(impl=policy), config)
    fqe.fit(dataset, UPDATES, UPDATES, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    first = np.repeat([episode.observations[0] for episode in dataset.episodes], 8, axis=0)
    return float(fqe.predict_value(first, act(first)).mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    RNG = np.random.default_rng(0)
    saved, estimates, seconds = dict(np.load(sys.argv[1])), [], []
    for each in range(sum(name.endswith(".mean") for name in saved)):
        start = time.process_time()
        estimates.append(estimate(saved, each, float(sys.argv[2])))
        seconds.append(time.process_time() - start)
    print(json.dumps({"estimates": estimates, "seconds": seconds}))
