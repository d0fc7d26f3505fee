"""What the privacy guarantee is for: each record, or each person with all of their records."""

from functools import cached_property

import torch
from torch import Tensor

from tabir_core.data.records import Records


class Units:
    """A person's records divide that person's allowance equally, so that all of them together weigh as one would."""

    def __init__(self, records: Records, *, by_person: bool = True) -> None:
        people, self._rows = records.people() if by_person else None, len(records)
        # Each record's unit, and each unit's number of records.
        self.owners: Tensor | None = None
        if people is not None:
            _, self.owners, self._sizes = people.unique(return_inverse=True, return_counts=True)

    def __len__(self) -> int:
        return self._rows if self.owners is None else len(self._sizes)

    @cached_property
    def portions(self) -> Tensor:
        """Each record's part of its unit's allowance."""
        return torch.ones(self._rows).double() if self.owners is None else 1 / self._sizes[self.owners].double()

    def records_of(self, sample: Tensor) -> tuple[Tensor, Tensor | None]:
        """The positions of these units' records, and their portions unless all are whole."""
        if self.owners is None:
            return sample, None
        positions = torch.zeros(len(self), dtype=torch.bool).index_fill_(0, sample, True)[self.owners].nonzero()[:, 0]
        return positions, self.portions[positions]
