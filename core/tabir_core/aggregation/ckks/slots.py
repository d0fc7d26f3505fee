"""Contributions as rows of numbers within -1 and 1, one row to a ciphertext. Each is scaled by its tensor's bound."""

import torch
from torch import Tensor

from tabir_core.aggregation.ckks.ciphertexts import DEGREE
from tabir_core.aggregation.codec import VALUE_BITS, parts
from tabir_core.aggregation.hook import Attempt
from tabir_core.tensors import Layout, Tensors

# A ciphertext holds DEGREE real numbers, as half as many complex ones. The last is for the sites' tags.
WIDTH = DEGREE - 1
# A decrypted sum is returned as whole numbers of this.
STEP = 2.0**-VALUE_BITS


def row_count(layout: Layout) -> int:
    return -(-sum(spec.size for spec in layout.values()) // WIDTH)


def encode(contribution: Tensors, weight: int, attempt: Attempt) -> Tensor:
    rows = torch.zeros(row_count(attempt.layout), WIDTH, dtype=torch.float64)
    for name, spec, part in parts(rows, attempt.layout):
        part.copy_(contribution[name].flatten()).mul_(weight / attempt.cohort_weight / spec.bound)
    return rows


def decode(steps: Tensor, weight: int, attempt: Attempt) -> Tensors:
    """The weighted mean of sites whose weights add up to `weight`."""
    unit = STEP * attempt.cohort_weight / weight
    mean = Tensors()
    for name, spec, part in parts(steps, attempt.layout):
        mean[name] = part.double().mul_(unit * spec.bound).to(spec.dtype).view(spec.shape)
    return mean
