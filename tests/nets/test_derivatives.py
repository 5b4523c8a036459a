"""Every hand-derived derivative against central differences, in float64."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import trajframe as tj
from trajframe.learn.algorithms import gail
from trajframe.learn.algorithms.cloning import likelihood_gradient
from trajframe.learn.algorithms.ppo import clipped_gradient
from trajframe.learn.algorithms.trpo import fisher_product, surrogate_gradient
from trajframe.learn.critic_update import squared_error_gradient
from trajframe.learn.shards import ForwardPass, Shard
from trajframe.nets.adam import Adam
from trajframe.nets.mlp import MLP

ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiBinary(3),
    spaces.Box(np.float32([-2, 0]), np.float32([2, 10])),
]
ROWS = 12


def differences(function, x, step=1e-6):
    return np.array([(function(x + step * unit) - function(x - step * unit)) / (2 * step) for unit in np.eye(len(x))])


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[(space, kind) for space in ACTION_SPACES for kind in ("tanh", "relu")], ids=str)
def case(request, rng):
    space, activation = request.param
    policy = tj.Policy.new(spaces.Box(-1, 1, (3,)), space, hidden=(5, 4), activation=activation)
    policy = policy.with_parameters(0.5 * rng.standard_normal(len(policy.parameters)))
    inputs = rng.standard_normal((ROWS, 3))
    return policy, inputs, policy.distribution(inputs).sample(rng)


def shard_of(policy, inputs, actions):
    shard = Shard(inputs, actions, policy.distribution(inputs).logprob(actions))
    shard.policy = policy
    shard.passes = shard.fisher_passes = [
        ForwardPass(rows, *policy.forward(inputs[rows])) for rows in (slice(5), slice(5, None))
    ]
    return shard


def test_the_surrogate_gradient(case, rng):
    policy, inputs, actions = case
    shard = shard_of(*case)
    shard.advantage = rng.standard_normal((ROWS, 2))

    def surrogate(parameters):
        new = policy.with_parameters(parameters).distribution(inputs)
        return np.exp(new.logprob(actions) - shard.logprob) @ shard.advantage.mean(axis=1) + 0.3 * new.total_entropy()

    assert surrogate_gradient(shard, 0.3) == close(differences(surrogate, policy.parameters))


def test_the_fisher_product_is_the_hessian_of_the_kl(case, rng):
    policy, inputs, _ = case
    old, vector, step = policy.distribution(inputs), rng.standard_normal(len(policy.parameters)), 1e-4

    def kl_gradient(at):
        return differences(lambda x: old.total_kl(policy.with_parameters(x).distribution(inputs)), at, 1e-5)

    expected = (kl_gradient(policy.parameters + step * vector) - kl_gradient(policy.parameters - step * vector)) / (
        2 * step
    )
    assert fisher_product(shard_of(*case), vector) == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("heads", [1, 3])
def test_the_clipped_gradient(case, rng, heads):
    policy, inputs, actions = case
    old = policy.distribution(inputs).logprob(actions) + np.linspace(-0.5, 0.5, ROWS)
    advantage = rng.standard_normal((ROWS, heads))

    def objective(parameters):
        new = policy.with_parameters(parameters).distribution(inputs)
        ratio = np.exp(new.logprob(actions) - old)[:, None]
        return (
            np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean(axis=1).sum()
            + 0.1 * new.total_entropy()
        )

    gradient = clipped_gradient(policy, inputs, actions, old, advantage, 0.2, 0.1)
    assert gradient == close(differences(objective, policy.parameters))


def test_the_cloning_gradient(case):
    policy, inputs, actions = case
    expected = differences(
        lambda x: policy.with_parameters(x).distribution(inputs).logprob(actions).sum(), policy.parameters
    )
    assert likelihood_gradient(policy, inputs, actions, 0.0) == close(expected)


def test_entropy_and_kl_agree_with_sampling(case, rng):
    policy, inputs, _ = case
    inputs = inputs[:1].repeat(40_000, axis=0)
    old = policy.distribution(inputs)
    new = policy.with_parameters(policy.parameters + 0.1 * rng.standard_normal(len(policy.parameters))).distribution(
        inputs
    )
    actions = old.sample(rng)
    assert old.total_entropy() / len(inputs) == pytest.approx(-old.logprob(actions).mean(), abs=0.02)
    assert old.total_kl(new) / len(inputs) == pytest.approx(
        (old.logprob(actions) - new.logprob(actions)).mean(), abs=0.02
    )


def network(rng, outputs):
    blank = MLP.new([3, 5, 4, outputs], "tanh", rng, head_gain=1)
    return blank.with_parameters(rng.standard_normal(len(blank.parameters)))


def test_the_critic_gradient_with_several_heads(rng):
    net, inputs, targets = network(rng, 3), rng.standard_normal((ROWS, 3)), rng.standard_normal((ROWS, 3))
    expected = differences(lambda x: np.square(net.with_parameters(x)(inputs) - targets).sum() / 2, net.parameters)
    assert squared_error_gradient(net, inputs, targets) == close(expected)


@pytest.mark.parametrize("is_expert", [False, True])
def test_the_discriminator_gradient(rng, is_expert):
    net, inputs = network(rng, 1), rng.standard_normal((ROWS, 3))

    def loss(parameters):
        belief = stats.bernoulli(1 / (1 + np.exp(-net.with_parameters(parameters)(inputs))))
        return -(belief.logpmf(int(is_expert)) + gail.ENTROPY_BONUS * belief.entropy()).sum()

    assert gail.classification_gradient(net, inputs, is_expert=is_expert)[0] == close(differences(loss, net.parameters))


def test_the_fast_tanh_is_tanh_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 10_001), [-np.inf, np.inf, np.nan, 1e30]]).astype(np.float32)[:, None]
    fast = MLP([1, 1, 1], "tanh", np.float32([1, 0, 1, 0]))(x)
    np.testing.assert_allclose(fast, np.tanh(x.astype(np.float64)), atol=4e-7, rtol=0)


def test_adam_follows_the_paper(rng):
    parameters = rng.standard_normal(5).astype(np.float32)
    expected, adam, m, v = parameters.astype(float), Adam.new(parameters), 0, 0
    for t in range(1, 20):
        g = rng.standard_normal(5)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        expected -= 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        adam.descend(parameters, g, 0.01)
        adam.descend(parameters, g * np.nan, 0.01)
    assert parameters == pytest.approx(expected, abs=1e-5)


def test_a_compiled_pass_of_regression_has_the_bits_of_separate_steps(rng):
    inputs, targets = rng.standard_normal((2, 40, 3), np.float32)
    targets[7] = np.nan
    minibatches = [np.arange(40)[part::3] for part in range(3)]
    together, apart = (MLP.new([3, 5, 4, 3], "tanh", np.random.default_rng(1), head_gain=1) for _ in range(2))
    one, other = Adam.new(together.parameters), Adam.new(apart.parameters)
    for _ in range(2):
        one.regress(together, inputs, targets, minibatches, 0.01)
        for rows in minibatches:
            gradient = squared_error_gradient(apart, inputs[rows], targets[rows])
            other.descend(apart.parameters, gradient / len(rows), 0.01)
    assert one.steps == other.steps == 4
    np.testing.assert_array_equal(together.parameters, apart.parameters)
