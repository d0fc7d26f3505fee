"""The codec between a task and an aggregation method. It owns the weighting, the range and the word size.

Every method computes a weighted mean. For an averaged stage, a site's weight is its row count. For any other stage
every site has weight 1, and the codec turns the mean back into the sum.

Methods that carry whole numbers use fixed point. A site encodes its values times its share of the cohort's weight. The
shares add up to at most one, so a sum of values within a tensor's bound is within that bound too, however many sites
there are and however they are weighted.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Attempt, Sum
from tabir_core.errors import UnfitError
from tabir_core.job.settings import MOST_PRIVATE_ROWS
from tabir_core.privacy.plan import Stage
from tabir_core.privacy.randomness import BLOCK
from tabir_core.tensors import Layout, Spec, Tensors, largest_magnitude

WORD = torch.int64
# Of a word's bits, one is the sign and one is room for every site's rounding.
VALUE_BITS = 8 * WORD.itemsize - 2


@dataclass(frozen=True)
class Total:
    """What the engine hands to a task at the end of a round.

    Attributes:
        values: The sum of the sites' contributions, or for an averaged stage their weighted mean.
        rows: The row counts of `sites` together. Under DP they are the public ones.
        sites: The sites in the sum.
        singles: Each site's weight and contribution, where the task asked for them and the method reveals them.
    """

    values: Tensors
    rows: int
    sites: tuple[str, ...]
    singles: Mapping[str, tuple[int, Tensors]] = field(default_factory=dict)


@dataclass(frozen=True)
class Codec:
    """The weights and ranges of one attempt.

    Attributes:
        exact: Whether contributions must be added without rounding, and whatever their values.
        cohort_size, cohort_rows: As the coordinator states them.
    """

    stage: Stage
    exact: bool
    cohort_size: int
    cohort_rows: int

    def weight(self, rows: int) -> int:
        """Returns the weight of a site with this many rows."""
        return rows if self.stage.averaged else 1

    @property
    def cohort_weight(self) -> int:
        """At least the sum of the weights. For a sum it is a power of two, so that dividing by it rounds nothing."""
        return self.cohort_rows if self.stage.averaged else 1 << (self.cohort_size - 1).bit_length()

    @property
    def layout(self) -> Layout:
        """The stage's contribution, with the bounds that the method must carry."""
        if self.stage.averaged:
            return self.stage.contribution
        return {name: replace(spec, bound=self._bound_of_sum(spec)) for name, spec in self.stage.contribution.items()}

    def _bound_of_sum(self, spec: Spec) -> float:
        if self.exact:  # all of a site's records and the largest noise fit, and the coordinator has no say in it
            return 2 * MOST_PRIVATE_ROWS * self.stage.sensitivity
        return spec.bound * self.cohort_rows

    def total(self, recovered: Sum, rows: int) -> Total:
        """Returns what a method recovered from sites of this many rows, as the task expects it."""
        values = recovered.mean if self.stage.averaged else Tensors(recovered.mean) * recovered.weight
        return Total(values, rows, recovered.sites, recovered.singles)


def check_range(contribution: Tensors, layout: Layout, method: str) -> None:
    """Raises UnfitError if a value is beyond its tensor's bound."""
    for name, spec in layout.items():
        if not (largest := largest_magnitude(contribution[name])) <= spec.bound:
            raise UnfitError(
                f"{name} reaches {largest:.3g}, but {method} aggregation carries at most {spec.bound:.3g}. "
                "Lower the learning rate, or scale the data."
            )


def encode_words(contribution: Tensors, weight: int, attempt: Attempt, words: Tensor) -> None:
    """Writes a site's weighted contribution into the first of `words`, in fixed point."""
    for name, spec, part in parts(words, attempt.layout):
        factor = _scale(spec) * (weight / attempt.cohort_weight)
        for target, values in zip(part.split(BLOCK), contribution[name].flatten().split(BLOCK), strict=True):
            target.copy_(values.to(torch.float64, copy=True).mul_(factor).round_())


def decode_words(words: Tensor, weight: int, attempt: Attempt) -> Tensors:
    """Returns the weighted mean, from the sum of the words of sites whose weights add up to `weight`."""
    mean = Tensors()
    for name, spec, part in parts(words, attempt.layout):
        factor = attempt.cohort_weight / weight / _scale(spec)
        mean[name] = torch.empty(spec.shape, dtype=spec.dtype)
        for target, values in zip(mean[name].view(-1).split(BLOCK), part.split(BLOCK), strict=True):
            target.copy_(values.double().mul_(factor))
    return mean


def parts(values: Tensor, layout: Layout) -> Iterator[tuple[str, Spec, Tensor]]:
    """Yields each tensor's name, spec and flat view of `values`, in the order in which they travel."""
    start = 0
    for name, spec in sorted(layout.items()):
        yield name, spec, values.view(-1)[start : start + spec.size]
        start += spec.size


def _scale(spec: Spec) -> float:
    return 2.0 ** (VALUE_BITS - math.ceil(math.log2(spec.bound)))
