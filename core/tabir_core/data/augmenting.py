"""The job's own random changes to training records. It is shown one at a time, so it cannot mix them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tabir_core.data.records import Batch, Records


class Augmented(Records):
    """`augment(inputs)` returns new inputs, and `augment(inputs, target)` both."""

    def __init__(self, records: Records, augment: Callable[..., Any]) -> None:
        self._records, self._augment = records, augment
        parameters = inspect.signature(getattr(augment, "forward", augment)).parameters.values()
        self._takes_target = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) > 1

    def __len__(self) -> int:
        return len(self._records)

    def people(self) -> Tensor | None:
        return self._records.people()

    def take(self, positions: Tensor) -> Batch:
        batch = self._records.take(positions)
        # Copies, since a view would lead to the other records.
        each = (batch.map(lambda tensor, at=at: torch.clone(tensor[at])) for at in range(len(batch)))  # type: ignore[misc]
        return Batch(*default_collate([self._changed(record) for record in each]))

    def _changed(self, record: Batch) -> Any:
        if self._takes_target:
            return self._augment(record.inputs, record.targets)
        return self._augment(record.inputs), record.targets
