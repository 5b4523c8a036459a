"""The compiled passes against NumPy's own products."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import trajframe as tj
from trajframe.kernels import matmul
from trajframe.nets.mlp import MLP

TRAINING = """
import sys, tempfile, warnings
import numba, numpy as np
warnings.simplefilter("error")
if "numpy" in sys.argv:
    product = np.matmul
    np.matmul = lambda *arguments, **keywords: product(*arguments, **keywords)
if "numba" in sys.argv:
    del numba.core.caching.CompileResultCacheImpl
import trajframe as tj
with tempfile.TemporaryDirectory() as out:
    run = tj.train("CartPole-v1", n_iterations=3, batch_steps=256, workers=1, tuned=False, out=out)
    print(tj.Policy.load(run).digest(), tj.read(run).select("logprob", "value").rows())
"""
PASSES = """
import numpy as np
from trajframe.nets.mlp import MLP
rng = np.random.default_rng(0)
network, x = MLP.new([17, 64, 1, 6], "tanh", rng, head_gain=1), rng.standard_normal((4, 60, 17), np.float32)
passed = network.forward(x[0])
print(network(x).tolist(), network.backward(passed, passed.outputs).tolist())
"""
CHANGED_UFUNCS = {
    "no methods": {},
    "another signature": {"_resolve_dtypes_and_context": lambda: None},
    "no capsule": {"_resolve_dtypes_and_context": lambda dtypes: (dtypes, None), "_get_strided_loop": id},
    "no loop": {"_resolve_dtypes_and_context": np.matmul._resolve_dtypes_and_context, "_get_strided_loop": id},
}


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


@pytest.mark.parametrize("change", CHANGED_UFUNCS)
def test_a_change_in_numpys_private_methods_is_noticed(monkeypatch, change):
    assert matmul._strided_loop(np.dtype(np.float32))
    monkeypatch.setattr(np, "matmul", SimpleNamespace(**CHANGED_UFUNCS[change]))
    assert matmul._strided_loop(np.dtype(np.float32)) is None


def test_without_numpys_private_methods_the_passes_have_the_same_bits():
    def passes(before=""):
        return subprocess.run([sys.executable, "-c", before + PASSES], stdout=subprocess.PIPE, check=True).stdout

    assert passes() == passes("import numpy; numpy.matmul = None")


@pytest.mark.slow
def test_training_gives_the_same_bits_without_the_private_parts_of_numpy_and_numba():
    def train(*without):
        return subprocess.run([sys.executable, "-c", TRAINING, *without], stdout=subprocess.PIPE, check=True).stdout

    assert train() == train("numpy", "numba")
