"""Conditions on the rows to draw, such as `age>=65`."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_ingest.parse_values import Floats, read_column
from tabir_ingest.read_table import Sheet
from tabir_tasks.synthesis.lattice import Lattice

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


@dataclass(frozen=True)
class Condition:
    """A comparison of one column with a value.

    Attributes:
        column: The column's index among the modelled columns.
        compare: The comparison operator.
        position: The value, as a position on the column's lattice or between two positions.
        lattice: The column's lattice.
    """

    column: int
    compare: Callable[[Any, Any], Any]
    position: float
    lattice: Lattice

    @property
    def edges(self) -> Floats:
        """The positions at which the condition's truth can change."""
        return np.array([np.ceil(self.position), np.floor(self.position) + 1])

    def holds(self, positions: Floats) -> NDArray[np.bool_]:
        """Returns which positions meet the condition. A missing value meets no comparison with a value."""
        is_comparable = (positions != self.lattice.gap) | (self.position == self.lattice.gap)
        return np.asarray(self.compare(self.lattice.in_bounds(positions), self.position) & is_comparable)


def all_hold(conditions: Sequence[Condition], column: int, positions: Floats) -> NDArray[np.bool_]:
    """Returns which positions of this column meet all the conditions on it."""
    own = [condition.holds(positions) for condition in conditions if condition.column == column]
    return np.asarray(np.all([np.ones(len(positions), bool), *own], axis=0))


def parse(text: str, schema: Schema, lattices: Sequence[Lattice]) -> Condition:
    """Parses a condition such as `age>=65`. Raises InputError if its column, operator or value is not valid."""
    names = [lattice.name for lattice in lattices]
    # A column's name may itself hold a sign, and so may a value, as in `income=>50K`.
    signs = re.finditer("|".join(COMPARISONS), text)
    if not (sign := next((sign for sign in signs if schema.name_of(text[: sign.start()]) in names), None)):
        raise InputError(
            f"The condition {text!r} should be a column, one of = != < <= > >=, and a value, such as 'age>=65'. "
            f"The columns are {', '.join(names):.400}."
        )
    column = names.index(schema.name_of(text[: sign.start()]) or "")
    lattice, compare, cell = lattices[column], COMPARISONS[sign[0]], text[sign.end() :].strip()
    value = _read(cell, schema, lattice, text)
    if compare not in (operator.eq, operator.ne) and (np.isnan(value) or not lattice.is_ordered):
        raise InputError(f"In the condition {text!r}, a category or an empty value can only follow = or !=.")
    if np.isnan(value):
        return Condition(column, compare, lattice.gap, lattice)
    position = np.clip(lattice.place(value), lattice.first - 0.5, lattice.last + 0.5)
    return Condition(column, compare, float(position), lattice)


def _read(cell: str, schema: Schema, lattice: Lattice, text: str) -> float:
    """Parses a condition's value in the same way as a table's cell."""
    column, sheet = lattice.column, Sheet(Path(), pd.DataFrame({lattice.name: [cell]}, dtype=object), False)
    with suppress(InputError):
        found = read_column(sheet, schema, lattice.name)
        if not found.unreadable:
            return float(found.numbers[0])
    wanted = {"datetime": "a date such as 2024-12-31"}.get(column.type, "a number, such as 1250.5")
    wanted = wanted if lattice.is_ordered else f"one of {', '.join(column.categories):.400}"
    raise InputError(f"In the condition {text!r}, {cell!r} should be {wanted}.")
