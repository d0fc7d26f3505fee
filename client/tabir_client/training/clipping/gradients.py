"""One parameter's gradient for every record of a batch, in forms that need not hold it written out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


class RecordGradients(ABC):
    """Every tensor here has one record in each row."""

    @abstractmethod
    def squared_norms(self) -> Tensor: ...

    @abstractmethod
    def weighted_sum(self, scales: Tensor) -> Tensor:
        """Flat, or in any shape that has the parameter's order."""

    @abstractmethod
    def written_out(self) -> Tensor: ...

    def finite(self) -> Self:
        return replace(self, **{name: t.nan_to_num(0, 0, 0) for name, t in self._tensors().items()})  # type: ignore[type-var]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Explicit(RecordGradients):
    gradients: Tensor

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.written_out())

    def weighted_sum(self, scales: Tensor) -> Tensor:
        return scales.to(self.gradients.dtype) @ self.written_out()

    def written_out(self) -> Tensor:
        return self.gradients.reshape(len(self.gradients), -1)


@dataclass(frozen=True)
class Outer(RecordGradients):
    """A matrix's gradient as the sum, over the positions at which it was applied, of `backprop` times `inputs`.

    Both are shaped (records, groups, positions, features); a grouped convolution has a matrix for each group.
    """

    inputs: Tensor
    backprop: Tensor

    @property
    def is_worth_it(self) -> bool:
        """Whether two Gram matrices are smaller than the gradient."""
        return 2 * self.inputs.shape[2] ** 2 < self.inputs.shape[3] * self.backprop.shape[3]

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[2] == 1:
            return (_squared_norms(self.inputs) * _squared_norms(self.backprop)).sum((1, 2))
        return _ghost_norms(self.inputs @ self.inputs.mT, self.backprop).sum(1)

    def weighted_sum(self, scales: Tensor) -> Tensor:
        scaled = self.backprop * scales.to(self.backprop.dtype).view(-1, 1, 1, 1)
        return scaled.transpose(0, 1).flatten(1, 2).mT @ self.inputs.transpose(0, 1).flatten(1, 2)

    def written_out(self) -> Tensor:
        return (self.backprop.mT @ self.inputs).flatten(1)


@dataclass(frozen=True)
class Lookup(RecordGradients):
    """An embedding's gradient: at each position, `backprop` goes to the row that `ids` names."""

    ids: Tensor
    backprop: Tensor
    rows: int

    @property
    def is_worth_it(self) -> bool:
        return 2 * self.ids.shape[1] ** 2 < self.rows * self.backprop.shape[2]

    def squared_norms(self) -> Tensor:
        return _ghost_norms(self.ids[:, :, None] == self.ids[:, None, :], self.backprop)

    def weighted_sum(self, scales: Tensor) -> Tensor:
        scaled = self.backprop * scales.to(self.backprop.dtype).view(-1, 1, 1)
        return scaled.new_zeros(self.rows, scaled.shape[2]).index_add_(0, self.ids.flatten(), scaled.flatten(0, 1))

    def written_out(self) -> Tensor:
        records, _, width = self.backprop.shape
        places = self.ids[:, :, None].expand_as(self.backprop)
        return self.backprop.new_zeros(records, self.rows, width).scatter_add_(1, places, self.backprop).flatten(1)


def combined(uses: list[RecordGradients]) -> RecordGradients:
    """The gradient of a parameter from all of its uses, in the cheapest form."""
    first, *others = uses
    alike = [use for use in uses if isinstance(use, Outer) and use.inputs.shape[1] == 1]
    if others and len(alike) == len(uses):
        first, others = Outer(torch.cat([u.inputs for u in alike], 2), torch.cat([u.backprop for u in alike], 2)), []
    if not others and isinstance(first, Outer | Lookup) and first.is_worth_it:
        return first
    return Explicit(sum((use.written_out() for use in others), first.written_out()))


def _squared_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return norms.square()


def _ghost_norms(input_gram: Tensor, backprop: Tensor) -> Tensor:
    """|G^T A|^2 = <A A^T, G G^T> (Li et al., 2022)."""
    products = (backprop @ backprop.mT).mul_(input_gram)
    # Large terms that cancel leave mostly rounding error. Allowing for it keeps the norm from being understated.
    uncancelled = products.diagonal(dim1=-2, dim2=-1).sqrt().sum(-1).square()
    return products.sum((-2, -1)).clamp(min=0) + 8 * torch.finfo(products.dtype).eps * uncancelled
