"""Where each column's features lie in the model. It follows from the job alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

MOST_KNOTS = 24
# The features that are whitened together, unless an encoder has more. All others are scaled one by one.
MOST_WHITENED = 768
# Each product multiplies two factors, and each factor is a function of one column.
FACTORS, PRODUCTS = 48, 160


@dataclass(frozen=True)
class Variable:
    """A column of inputs or labels: a number within `bounds`, or one of `categories`.

    Attributes:
        zero, unit: For a number that has been scaled, what 0 and a step of 1 have become.
    """

    name: str
    bounds: tuple[float, float] = (0.0, 1.0)
    categories: int = 0
    is_whole: bool = False
    zero: float = 0.0
    unit: float = 1.0


@dataclass(frozen=True)
class FeatureLayout:
    """The features are the intercept, each number's, each category's, the encoder's, and the products.

    A number has a hat function at each of its knots, and a category an indicator for each value. Both end in an
    indicator for a gap.

    Attributes:
        inputs: The first columns of a record. Any further ones go to the encoder.
        labels: One category for classes, several of two values for many labels, or numbers.
        encoded: How many features the encoder gives.
    """

    inputs: tuple[Variable, ...]
    labels: tuple[Variable, ...]
    encoded: int = 0

    @cached_property
    def numbers(self) -> list[int]:
        """The positions of the numbers among `inputs`."""
        return [at for at, variable in enumerate(self.inputs) if not variable.categories]

    @cached_property
    def categories(self) -> list[int]:
        return [at for at, variable in enumerate(self.inputs) if variable.categories]

    @cached_property
    def knots(self) -> int:
        """The most knots that a number may have."""
        return max(2, min(MOST_KNOTS, (MOST_WHITENED - PRODUCTS) // max(1, len(self.numbers)) - 1))

    @cached_property
    def blocks(self) -> dict[int, slice]:
        """By position among `inputs`, that column's features."""
        blocks, start = {}, 1
        for at in [*self.numbers, *self.categories]:
            width = (self.inputs[at].categories or self.knots) + 1
            blocks[at] = slice(start, start + width)
            start += width
        return blocks

    @cached_property
    def additive(self) -> int:
        """How many features the intercept and the columns have."""
        return max([1, *(block.stop for block in self.blocks.values())])

    @property
    def products(self) -> int:
        return PRODUCTS if len(self.inputs) > 1 else 0

    @property
    def encoded_block(self) -> slice:
        return slice(self.additive, self.additive + self.encoded)

    @property
    def product_block(self) -> slice:
        return slice(self.encoded_block.stop, self.width)

    @property
    def width(self) -> int:
        return self.additive + self.encoded + self.products

    @property
    def kind(self) -> Literal["number", "yes or no", "class"]:
        """What each output predicts."""
        categories = self.labels[0].categories
        return "class" if categories > 2 else "yes or no" if categories else "number"

    @property
    def outputs(self) -> int:
        return self.labels[0].categories if self.kind == "class" else len(self.labels)

    @property
    def whitened(self) -> int:
        """How many features are whitened together."""
        return min(self.width, MOST_WHITENED + self.encoded)

    def starts(self, columns: list[int]) -> Tensor:
        """Returns the first feature of each of these columns."""
        return torch.tensor([self.blocks[at].start for at in columns], dtype=torch.int64)


def hats(values: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
    """Places each value between two knots. Beyond the outer knots, a value counts as the nearest one.

    Args:
        values: A column for each variable. A gap is NaN.
        knots: A row for each variable. Its last knot may be repeated, to fill the row.

    Returns:
        The positions of two hat functions, and their values, which add up to 1. Both have a last axis of two. A gap is
        at the position after the last knot.
    """
    knots, count = knots.sort(1).values, knots.shape[1]
    inside = values.T.nan_to_num(0).clamp(knots[:, :1], knots[:, -1:]).contiguous()
    upper = torch.searchsorted(knots, inside).clamp(1, count - 1)
    low, high = knots.gather(1, upper - 1), knots.gather(1, upper)
    share = ((inside - low) / (high - low)).nan_to_num(0, 0, 0).clamp(0, 1).T
    is_gap = values.isnan()
    upper, share = torch.where(is_gap, count, upper.T), torch.where(is_gap, 1.0, share)
    return torch.stack([upper - 1, upper], -1), torch.stack([1 - share, share], -1)


def codes(values: Tensor, variables: list[Variable]) -> Tensor:
    """Returns each category's position. A gap is at the position after the last category."""
    counts = torch.tensor([variable.categories for variable in variables], dtype=torch.int64)
    return values.nan_to_num(math.inf).clamp(min=0).minimum(counts).long()
