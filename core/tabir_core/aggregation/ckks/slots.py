"""Contributions as rows of numbers within -1 and 1, one row to a ciphertext.

A site scales its values by their tensor's bound and by its share of the cohort's weight. The shares add up to at most
one, so the sum is within -1 and 1 too, however many sites there are and however they are weighted.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tabir_core.aggregation.ckks.ciphertexts import DEGREE
from tabir_core.aggregation.hook import Attempt
from tabir_core.errors import UnfitError
from tabir_core.tensors import Layout, Spec, Tensors

# A ciphertext holds DEGREE real numbers, as half as many complex ones. The last is for the sites' tags.
WIDTH = DEGREE - 1
# A decrypted sum is returned as whole numbers of this.
STEP = 2.0**-62


def row_count(layout: Layout) -> int:
    return -(-sum(spec.size for spec in layout.values()) // WIDTH)


def check_fit(contribution: Tensors, layout: Layout) -> None:
    for name, spec in layout.items():
        if spec.size and not (largest := float(contribution[name].abs().max())) <= spec.bound:
            raise UnfitError(
                f"{name} reaches {largest:.3g}, but ckks aggregation carries at most {spec.bound:.3g}. "
                "Lower the learning rate, or scale the data."
            )


def encode(contribution: Tensors, weight: int, attempt: Attempt) -> Tensor:
    rows = torch.zeros(row_count(attempt.layout), WIDTH, dtype=torch.float64)
    for name, spec, part in _parts(rows, attempt.layout):
        part.copy_(contribution[name]).mul_(weight / attempt.cohort_weight / spec.bound)
    return rows


def decode(steps: Tensor, weight: int, attempt: Attempt) -> Tensors:
    """The weighted mean of sites whose weights add up to `weight`."""
    unit, parts = STEP * attempt.cohort_weight / weight, _parts(steps, attempt.layout)
    return Tensors({name: part.double().mul_(unit * spec.bound).to(spec.dtype) for name, spec, part in parts})


def _parts(rows: Tensor, layout: Layout) -> Iterator[tuple[str, Spec, Tensor]]:
    start = 0
    for name, spec in sorted(layout.items()):
        yield name, spec, rows.view(-1)[start : start + spec.size].view(spec.shape)
        start += spec.size
