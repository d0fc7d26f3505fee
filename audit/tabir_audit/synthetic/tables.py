"""The tables of an audit, each as text and as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_audit.synthetic.geometry import Floats, Positions
from tabir_core.data.schema import Schema

FEWEST_ROWS = 10


@dataclass(frozen=True)
class Table:
    path: Path
    # As text, indexed by their row in the file. Ids and free text are here too, if the file has them.
    cells: pd.DataFrame
    # Numbers, seconds since 1970 and categories' positions, with NaN for a gap.
    values: Floats

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Positions) -> "Table":
        return Table(self.path, self.cells.iloc[positions], self.values[positions])

    def split(self, count: int) -> tuple["Table", "Table"]:
        first, rest = np.split(np.arange(len(self)), [count])
        return self.take(first), self.take(rest)

    def head(self, count: int) -> "Table":
        return self.split(count)[0]

    @cached_property
    def keys(self) -> "pd.Series[int]":
        """Equal for rows that mean the same, however they are spelt."""
        canonical = np.where(np.isnan(self.values), np.inf, self.values + 0.0)
        return pd.util.hash_pandas_object(pd.DataFrame(canonical), index=False)

    def found_in(self, other: "Table") -> NDArray[np.bool_]:
        return self.keys.isin(other.keys).to_numpy()


@dataclass(frozen=True)
class Tables:
    """Each is in a random order, so its head is a sample."""

    schema: Schema
    synthetic: Table
    train: Table
    holdout: Table
    reference: Table | None
    label: str | None = None
    # Columns that have no part in `values`.
    ids: Sequence[str] = ()
    texts: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def is_category(self) -> list[bool]:
        return [column.type == "category" for column in self.schema.columns.values()]
