from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest

from trajframe.table.named_arrays import as_mapping, named_arrays

Pair = namedtuple("Pair", "left right")
Step = make_dataclass("Step", ["state", "reward", "info"])


def test_nested_containers_give_each_array_under_its_path():
    step = Step(state=Pair(np.array([1, 2]), {"at": Pair(3, 4)}), reward=[0.5, 1.5], info=None)
    found = {name: array.tolist() for name, array in named_arrays(as_mapping(step)).items()}
    assert found == {"state/left": [1, 2], "state/right/at": [3, 4], "reward": [0.5, 1.5]}


@pytest.mark.slow
def test_bfloat16_of_jax_and_torch_becomes_float32():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    values = [0.5, -3.0]
    pair = Pair(jnp.array(values, jnp.bfloat16), torch.tensor(values, dtype=torch.bfloat16, requires_grad=True))
    found = [(array.dtype, array.tolist()) for array in named_arrays(as_mapping(pair)).values()]
    assert found == [(np.float32, values)] * 2
