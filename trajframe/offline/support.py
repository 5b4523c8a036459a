"""Whether the stored steps hold actions like a policy's, in states like the ones where it would take them."""

import numpy as np

from trajframe.kernels.types import Floats, Integers
from trajframe.offline.targets import MOST_OUTPUTS, TargetPolicy

PROBES = 500
NEIGHBORS = 100
MOST_CANDIDATES = 20_000


def neighborhoods(inputs: Floats, count: int, seed: int) -> tuple[Integers, Integers]:
    """Some of the first `count` rows, and for each the other rows whose `inputs` are nearest."""
    candidates = np.random.default_rng([seed, *b"support"]).permutation(count)[:MOST_CANDIDATES]
    points, probes = inputs[candidates], min(PROBES, len(candidates))
    distance = np.square(points).sum(axis=1) - 2 * points[:probes] @ points.T
    np.fill_diagonal(distance, np.inf)
    nearest = min(NEIGHBORS, max(len(candidates) // 10, 1))
    return candidates[:probes], candidates[np.argpartition(distance, nearest - 1, axis=1)[:, :nearest]]


def unsupported_share(target: TargetPolicy, probes: Integers, neighbors: Integers) -> float:
    """The share of the policy's actions that nothing near their state resembles, beyond that of the stored actions."""
    taken = target.taken
    if target.action_count <= MOST_OUTPUTS:
        is_unseen = ~taken.weights[neighbors].any(axis=1)
        return float(((target.probabilities[probes] - taken.weights[probes]) * is_unseen).sum(axis=1).mean())

    def gaps(actions: Floats) -> Floats:
        return np.asarray(np.linalg.norm(taken.inputs[neighbors] - actions[probes, None], axis=2).min(axis=1))

    own = gaps(taken.inputs)
    # Bounded actions run from −1 to 1, and two discrete ones are at least √2 apart.
    far = 1.5 * np.quantile(own, 0.95) + 0.1 if target.action_count == np.inf else np.median(own) + 0.1
    return float(np.mean([gaps(choice.inputs) > far for choice in target.chosen]) - np.mean(own > far))
