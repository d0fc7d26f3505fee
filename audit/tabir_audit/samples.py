"""The base class of a file of rows and a file of images, which can take parts and find equal records."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Positions = NDArray[np.intp]


class Sample(ABC):
    """The records of one file.

    Attributes:
        noun: What messages call one record.
        values: One record in each row.
        names: How a person finds each record in the file.
    """

    noun: ClassVar[str]

    path: Path
    values: NDArray[Any]
    names: NDArray[Any]

    @abstractmethod
    def take(self, positions: Positions) -> Self: ...

    @property
    @abstractmethod
    def keys(self) -> NDArray[np.uint64]:
        """A hash of each record, equal for records that mean the same however they were stored."""

    def __len__(self) -> int:
        return len(self.values)

    def split(self, count: int) -> tuple[Self, Self]:
        """Returns the first `count` records, and the rest."""
        first, rest = np.split(np.arange(len(self)), [count])
        return self.take(first), self.take(rest)

    def head(self, count: int) -> Self:
        return self.take(np.arange(min(count, len(self))))

    def where(self, wanted: NDArray[np.bool_]) -> Self:
        return self.take(np.flatnonzero(wanted))

    def found_in(self, other: "Sample") -> NDArray[np.bool_]:
        """Marks the records that `other` holds too."""
        return np.isin(self.keys, other.keys)

    def distinct(self) -> Self:
        """Keeps the first of each set of equal records."""
        return self.take(np.sort(np.unique(self.keys, return_index=True)[1]))


S = TypeVar("S", bound=Sample)
