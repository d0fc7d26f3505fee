"""The design matrix: each record's features. A table's are sparse, so thousands of categories cost little."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# The most values that are held at once in float64.
CHUNK_VALUES = 1 << 21


@dataclass(frozen=True)
class Design:
    """A row for each record. The `sparse_width` sparse features come first, and then the `dense` ones.

    Attributes:
        positions, values: The sparse features that each record has. No position repeats within a record.
    """

    positions: Tensor
    values: Tensor
    sparse_width: int
    dense: Tensor

    def __len__(self) -> int:
        return len(self.dense)

    def times(self, weights: Tensor) -> Tensor:
        """Returns this matrix times `weights`. Those may lack the dense features."""
        sparse, dense = weights[: self.sparse_width], weights[self.sparse_width :]
        product = functional.embedding_bag(self.positions, sparse, per_sample_weights=self.values, mode="sum")
        if dense.numel():
            product = product + torch.cat([chunk.dense.double() @ dense for _, chunk in self.chunks()])
        return product

    def transposed_times(self, residuals: Tensor) -> Tensor:
        """Returns the transpose of this matrix times `residuals`."""
        positions = self.positions.flatten()
        sparse = [positions.bincount((self.values * own[:, None]).flatten(), self.sparse_width) for own in residuals.T]
        dense = sum(residuals[rows].T @ chunk.dense.double() for rows, chunk in self.chunks())
        return torch.cat([torch.stack(sparse).double(), torch.as_tensor(dense)], 1).T

    def columns(self, index: Tensor) -> Tensor:
        """Returns the features in `index`, which is sorted, as a dense matrix."""
        sparse = index[index < self.sparse_width]
        places = torch.full((self.sparse_width,), len(sparse)).index_copy_(0, sparse, torch.arange(len(sparse)))
        matrix = self.values.new_zeros(len(self), len(sparse) + 1).scatter_(1, places[self.positions], self.values)
        return torch.cat([matrix[:, :-1], self.dense[:, index[len(sparse) :] - self.sparse_width].double()], 1)

    def chunks(self, width: int = 0) -> Iterator[tuple[slice, "Design"]]:
        """Yields consecutive rows, few enough to be held as dense features of this `width`. There is at least one."""
        size = max(1, CHUNK_VALUES // max(1, width, self.dense.shape[1]))
        for rows in (slice(start, start + size) for start in range(0, max(1, len(self)), size)):
            yield rows, Design(self.positions[rows], self.values[rows], self.sparse_width, self.dense[rows])
