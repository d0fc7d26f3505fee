"""Records: anything from which a batch can be taken by position. Tabir does the sampling itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

LABEL_KEYS = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class Batch:
    # A tensor, or a dict or sequence of them, with one record in each row.
    inputs: Any
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | Tensor | tuple[slice, None]) -> "Batch":
        return Batch(tree_map(lambda tensor: tensor[rows], self.inputs), self.targets[rows])

    def to(self, device: torch.device) -> "Batch":
        return Batch(tree_map(lambda tensor: tensor.to(device), self.inputs), self.targets.to(device))


class Records(Protocol):
    def __len__(self) -> int: ...

    def take(self, positions: Tensor) -> Batch: ...


@dataclass(frozen=True)
class TensorRecords:
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, positions: Tensor) -> Batch:
        inputs = self.inputs.index_select(0, positions)
        return Batch(inputs / 255 if inputs.dtype == torch.uint8 else inputs, self.targets[positions])


@dataclass(frozen=True)
class DatasetRecords:
    """A torch dataset whose items are `(inputs, target)`, or dicts with the target under a key."""

    dataset: Sequence[Any]
    label: str | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, positions: Tensor) -> Batch:
        items = default_collate([self.dataset[position] for position in positions.tolist()])
        if isinstance(items, Mapping):
            inputs = dict(items)
            key = self.label or next((key for key in LABEL_KEYS if key in inputs), None)
            if key not in inputs:
                raise KeyError(f"set data.label to the key that holds the target, one of {', '.join(inputs)}")
            targets = inputs.pop(key)
        elif isinstance(items, Sequence) and len(items) == 2:
            inputs, targets = items
        else:
            raise TypeError("each item must be a pair (inputs, target), or a dict")
        if not isinstance(targets, Tensor):
            raise TypeError("each target must be a number or a tensor")
        return Batch(inputs, targets if targets.is_floating_point() else targets.long())


@dataclass(frozen=True)
class Subset:
    whole: Records
    positions: Tensor

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, positions: Tensor) -> Batch:
        return self.whole.take(self.positions[positions])


def in_order(records: Records, size: int = 256) -> Iterator[Batch]:
    return (records.take(positions) for positions in torch.arange(len(records)).split(size))
