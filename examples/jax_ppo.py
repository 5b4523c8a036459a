"""A compiled PPO on gymnax that stores every step with `tj.Writer`.

The lines marked `# storing` are all that trajframe adds. The loop's advantages can be computed again from the files.
Needs jax, optax and gymnax 1.1 or later.
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import trajframe as tj

ENV, GAMMA, LAM, CLIP = "CartPole-v1", 0.99, 0.95, 0.2
HIDDEN, EPOCHS, MINIBATCHES = (64, 64), 4, 4

env, env_params = gymnax.make(ENV)
optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-3))


class Transition(NamedTuple):
    """The fields have the steps table's own names. `lax.scan` stacks each as [ticks, lanes, ...]."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    logprob: jax.Array
    value: jax.Array
    next_state: jax.Array
    next_value: jax.Array


def new_network(key, sizes, last_scale):
    scales = [2**0.5] * (len(sizes) - 2) + [last_scale]
    layers = zip(jax.random.split(key, len(scales)), pairwise(sizes), scales, strict=True)
    return [(jax.nn.initializers.orthogonal(scale)(key, shape), jnp.zeros(shape[1])) for key, shape, scale in layers]


def forward(network, x):
    for weights, biases in network[:-1]:
        x = jnp.tanh(x @ weights + biases)
    return x @ network[-1][0] + network[-1][1]


def logprobs_of(params, states):
    return jax.nn.log_softmax(forward(params["actor"], states))


def value_of(params, states):
    return forward(params["critic"], states)[..., 0]


def chosen(logprobs, actions):
    return jnp.take_along_axis(logprobs, actions[..., None], -1)[..., 0]


def roll_out(params, lanes, keys):
    def tick(lanes, key):
        state, simulator = lanes
        action_key, step_key = jax.random.split(key)
        logprobs = logprobs_of(params, state)
        action = jax.random.categorical(action_key, logprobs)
        step = jax.vmap(env.step, (0, 0, 0, None))
        *lanes, reward, terminated, truncated, info = step(
            jax.random.split(step_key, len(state)), simulator, action, env_params
        )
        # gymnax resets in the same step, so where an episode ends, what the step led to is only in the info.
        after = info["final_observation"]
        estimates = chosen(logprobs, action), value_of(params, state), after, value_of(params, after)
        return tuple(lanes), Transition(state, action, reward, terminated, truncated, *estimates)

    return jax.lax.scan(tick, lanes, keys)


def advantages_of(chunk):
    def back(later, step):
        td_error = step.reward + GAMMA * ~step.terminated * step.next_value - step.value
        advantage = td_error + GAMMA * LAM * ~(step.terminated | step.truncated) * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(chunk.value[0]), chunk, reverse=True)[1]


def loss(params, steps, advantages):
    logprobs = logprobs_of(params, steps.state)
    log_ratio = chosen(logprobs, steps.action) - steps.logprob
    ratio, weights = jnp.exp(log_ratio), (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * weights, ratio.clip(1 - CLIP, 1 + CLIP) * weights).mean()
    value_error = jnp.square(value_of(params, steps.state) - (steps.value + advantages)).mean()
    entropy = -(jnp.exp(logprobs) * logprobs).sum(-1).mean()
    return 0.5 * value_error - gain - 0.01 * entropy, {"kl": (ratio - 1 - log_ratio).mean(), "entropy": entropy}


@jax.jit
def iterate(learner, lanes, tick_keys, epoch_keys):
    lanes, chunk = roll_out(learner[0], lanes, tick_keys)
    advantages = advantages_of(chunk)
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (chunk, advantages))

    def update(learner, rows):
        params, moments = learner
        gradient, metrics = jax.grad(loss, has_aux=True)(params, *jax.tree.map(lambda x: x[rows], batch))
        change, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(params, change), moments), metrics

    orders = jax.vmap(lambda key: jax.random.permutation(key, advantages.size))(epoch_keys)
    learner, metrics = jax.lax.scan(update, learner, orders.reshape(EPOCHS * MINIBATCHES, -1))
    return learner, lanes, chunk, advantages, jax.tree.map(jnp.mean, metrics)


def ppo(iterations: int, n_lanes: int, ticks: int):
    """Yields each iteration's chunk, advantages and metrics."""
    actor_key, critic_key, reset_key, key = jax.random.split(jax.random.key(0), 4)
    lanes = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, n_lanes), env_params)
    sizes = (lanes[0].shape[1], *HIDDEN)
    actor, critic = new_network(actor_key, (*sizes, env.num_actions), 0.01), new_network(critic_key, (*sizes, 1), 1)
    params = {"actor": actor, "critic": critic}
    learner = params, optimizer.init(params)
    for keys in jax.random.split(key, (iterations, ticks + EPOCHS)):
        learner, lanes, *results = iterate(learner, lanes, keys[:ticks], keys[ticks:])
        yield results


def train(out: Path | str, iterations: int = 100, n_lanes: int = 64, ticks: int = 128) -> tuple[Path, np.ndarray]:
    """Returns the run's folder, and the loop's own advantages in the order of its steps."""
    own_advantages = []
    with tj.Writer(out, env=f"gymnax/{ENV}", gamma=GAMMA) as writer:  # storing
        for iteration, (chunk, advantages, metrics) in enumerate(ppo(iterations, n_lanes, ticks)):
            writer.add(chunk, iteration)  # storing
            writer.log(**metrics)  # storing
            own_advantages.append(advantages)
    return writer.path, np.ravel(own_advantages)


if __name__ == "__main__":
    run, own = train("runs")
    steps = tj.read(run).with_columns(tj.gae(GAMMA, LAM)).sort("global_step")
    print(f"{run}: the table's advantages are within {np.abs(steps['advantage'].to_numpy() - own).max():.1e} of ours.")
    print(tj.episodes(steps).filter("complete").tail(3))
