"""A small task that dynamic programming solves exactly, and a simulator for it that owes nothing to trajframe."""

import numpy as np
import polars as pl

import trajframe as tj

STATES, ACTIONS, LIMIT, GAMMA = 4, 2, 6, 0.9
_rng = np.random.default_rng(7)
# The last of the outcomes is termination.
MOVES = _rng.dirichlet([1, 1, 1, 1, 0.6], (STATES, ACTIONS))
REWARDS = np.array([[0.0, 1.0], [2.0, -1.0], [0.5, 1.5], [-1.0, 1.0]])
STARTS = np.array([0.5, 0.3, 0.2, 0.0])
TARGET = np.array([[0.25, 0.75], [0.7, 0.3], [0.4, 0.6], [0.2, 0.8]])
BEHAVIORS = np.array([[[0.5, 0.5]] * STATES, [[0.6, 0.4], [0.45, 0.55], [0.3, 0.7], [0.5, 0.5]]])


def true_value(policy, horizon=LIMIT, gamma=GAMMA):
    value = np.zeros(STATES)
    for _ in range(horizon):
        value = (policy * (REWARDS + gamma * MOVES[..., :STATES] @ value)).sum(axis=1)
    return STARTS @ value


def draw(rng, probabilities):
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


def simulate(episodes, seed, behaviors=BEHAVIORS):
    """Each episode follows one of `behaviors`. The rows come interleaved, a step of every episode after another."""
    rng, ticks = np.random.default_rng(seed), []
    episode, state = np.arange(episodes), rng.choice(STATES, episodes, p=STARTS)
    for step in range(LIMIT):
        chances = behaviors[episode % len(behaviors), state]
        action = draw(rng, chances)
        following = draw(rng, MOVES[state, action])
        terminated = following == STATES
        ticks.append(
            {
                "episode": episode,
                "step": np.full(len(state), step),
                "state": state,
                "action": action,
                "reward": REWARDS[state, action] + rng.normal(0, 0.5, len(state)),
                "logprob": np.log(chances[np.arange(len(state)), action]),
                "terminated": terminated,
                "truncated": ~terminated & (step == LIMIT - 1),
                "final_state": following,
            }
        )
        episode, state = episode[~terminated], following[~terminated]
    table = pl.DataFrame({name: np.concatenate([tick[name] for tick in ticks]) for name in ticks[0]})
    return table.with_columns(pl.when("truncated").then("final_state"))


def agent(policy):
    def logprob(states, actions):
        with np.errstate(divide="ignore"):
            return np.log(policy[states, actions])

    return tj.Agent(lambda states, rng: draw(rng, policy[states]), logprob=logprob)
