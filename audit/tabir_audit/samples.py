"""What a file of rows and a file of images have in common: parts can be taken, and equal records found."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Positions = NDArray[np.intp]


class Sample(ABC):
    noun: ClassVar[str]

    path: Path
    # One record in each row.
    values: NDArray[Any]
    # How a person finds each in the file.
    names: NDArray[Any]

    @abstractmethod
    def take(self, positions: Positions) -> Self: ...

    @property
    @abstractmethod
    def keys(self) -> NDArray[np.uint64]:
        """Equal for records that mean the same, however they were stored."""

    def __len__(self) -> int:
        return len(self.values)

    def split(self, count: int) -> tuple[Self, Self]:
        first, rest = np.split(np.arange(len(self)), [count])
        return self.take(first), self.take(rest)

    def head(self, count: int) -> Self:
        return self.take(np.arange(min(count, len(self))))

    def shuffled(self, rng: np.random.Generator) -> Self:
        return self.take(rng.permutation(len(self)))

    def where(self, wanted: NDArray[np.bool_]) -> Self:
        return self.take(np.flatnonzero(wanted))

    def found_in(self, other: "Sample") -> NDArray[np.bool_]:
        return np.isin(self.keys, other.keys)

    def distinct(self) -> Self:
        return self.take(np.sort(np.unique(self.keys, return_index=True)[1]))


S = TypeVar("S", bound=Sample)
