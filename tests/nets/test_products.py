"""The compiled passes against NumPy's own products."""

import subprocess
import sys

import numpy as np
import pytest

import trajframe as tj
from trajframe.nets.mlp import MLP

WITHOUT_NUMPYS_LOOPS = """
import numpy as np
product, np.matmul = np.matmul, None
import trajframe.kernels.matmul
np.matmul = product

from trajframe.nets.mlp import MLP
rng = np.random.default_rng(0)
network, x = MLP.new([3, 5, 2], "relu", rng, head_gain=1), rng.standard_normal((4, 6, 3), np.float32)
(first, _), (second, _) = network.layers
hidden = np.maximum(x @ first, 0)
np.testing.assert_allclose(network(x), hidden @ second, atol=1e-5)
gradient = network.with_parameters(network.backward(network.forward(x[0]), hidden[0, :, :2]))
np.testing.assert_allclose(gradient.layers[1][0], hidden[0].T @ hidden[0, :, :2], atol=1e-5)
"""


def relu_network(sizes):
    rng = np.random.default_rng(0)
    blank = MLP.new(sizes, "relu", rng, head_gain=1)
    return blank.with_parameters(rng.standard_normal(len(blank.parameters), np.float32))


@pytest.mark.parametrize("sizes", [[4, 64, 64, 2], [1, 7, 1], [17, 1, 6], [5, 3]], ids=str)
@pytest.mark.parametrize("rows", [(0,), (1,), (33,), (1024,), (5, 1), (3, 32)], ids=str)
def test_a_forward_pass_has_the_bits_of_numpys_products(sizes, rows):
    network = relu_network(sizes)
    x = inputs = np.random.default_rng(1).standard_normal((*rows, sizes[0]), np.float32)
    for weight, bias in network.layers:
        expected = x @ weight + bias
        x = np.maximum(expected, 0)
    np.testing.assert_array_equal(network(inputs), expected)


def test_inputs_of_another_width_are_refused():
    with pytest.raises(tj.TrajframeError, match="reads 4 inputs was given 3"):
        relu_network([4, 2])(np.zeros((2, 3), np.float32))


def test_a_numpy_that_hides_its_loops_is_done_without():
    subprocess.run([sys.executable, "-c", WITHOUT_NUMPYS_LOOPS], check=True)
