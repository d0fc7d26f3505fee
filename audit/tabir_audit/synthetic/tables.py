"""The tables of an audit, each as text and as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_audit.samples import Floats, Positions, Sample
from tabir_audit.synthetic.files import Files
from tabir_core.data.schema import Schema


@dataclass(frozen=True)
class Table(Sample):
    """The rows of one file.

    Attributes:
        values: Numbers, seconds since 1970 and categories' positions, with NaN for a missing value.
        names: Each row's number in the file.
        cells: The rows as text. Ids and free text are here too, if the file has them.
    """

    noun = "row"

    path: Path
    values: Floats
    names: NDArray[Any]
    cells: pd.DataFrame

    def take(self, positions: Positions) -> Self:
        return type(self)(self.path, self.values[positions], self.names[positions], self.cells.iloc[positions])

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        canonical = np.where(np.isnan(self.values), np.inf, self.values + 0.0)
        return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(canonical), index=False))


@dataclass(frozen=True, kw_only=True)
class Tables(Files[Table]):
    """The tables of an audit, with the schema that they were read by.

    Attributes:
        label: The column to predict when measuring utility.
        texts: Ids, free text and other columns of both the synthetic and the training rows that have no part in
            `values`.
    """

    schema: Schema
    label: str | None = None
    texts: Sequence[str] = ()

    @property
    def is_category(self) -> list[bool]:
        return [column.type == "category" for column in self.schema.columns.values()]
