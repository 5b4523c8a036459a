"""Loops over independent categorical distributions laid side by side: part p has columns edges[p]:edges[p + 1]."""

import numpy as np

from trajframe.kernels.jit import kernel
from trajframe.kernels.types import Floats, Integers


@kernel
def softmax(logits: Floats, edges: Integers, probability: Floats, log_probability: Floats) -> None:
    for row in range(len(logits)):
        for part in range(len(edges) - 1):
            first, stop = edges[part], edges[part + 1]
            largest = logits[row, first]
            for column in range(first + 1, stop):
                largest = max(largest, logits[row, column])
            total = largest - largest
            for column in range(first, stop):
                probability[row, column] = np.exp(logits[row, column] - largest)
                total += probability[row, column]
            log_total = np.log(total)
            for column in range(first, stop):
                probability[row, column] /= total
                log_probability[row, column] = logits[row, column] - largest - log_total


@kernel
def draw(probability: Floats, edges: Integers, uniform: Floats, choice: Integers) -> None:
    for row in range(len(probability)):
        for part in range(len(edges) - 1):
            passed, cumulative = 0, 0.0
            for column in range(edges[part], edges[part + 1] - 1):
                cumulative += probability[row, column]
                passed += cumulative <= uniform[row, part]
            # Rounding can leave the sum short of 1, which must not hand the draw to a masked last choice.
            while passed and probability[row, edges[part] + passed] == 0:
                passed -= 1
            choice[row, part] = passed


@kernel
def sum_chosen(table: Floats, edges: Integers, choice: Integers, out: Floats) -> None:
    for row in range(len(table)):
        total = 0.0
        for part in range(len(edges) - 1):
            total += table[row, edges[part] + choice[row, part]]
        out[row] = total


@kernel
def weigh_scores(probability: Floats, edges: Integers, choice: Integers, weights: Floats, out: Floats) -> None:
    """out ← weight·(one-hot choice − probability): the gradient of Σ weight·logprob in the logits."""
    for row in range(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = probability[row, column] * -weights[row]
        for part in range(len(edges) - 1):
            out[row, edges[part] + choice[row, part]] += weights[row]


@kernel
def center_and_weigh(probability: Floats, edges: Integers, x: Floats) -> None:
    """x ← p·(x − Σp·x) within each part: the product with the softmax's Jacobian, which is also its Fisher matrix."""
    for row in range(len(x)):
        for part in range(len(edges) - 1):
            mean = 0.0
            for column in range(edges[part], edges[part + 1]):
                mean += probability[row, column] * x[row, column]
            for column in range(edges[part], edges[part + 1]):
                x[row, column] = probability[row, column] * (x[row, column] - mean)
