"""Numbers the values that a column may take. Generators work with these positions, whatever the column's type."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tabir_core.data.schema import Column, Schema
from tabir_core.errors import InputError
from tabir_ingest.parse_values import Floats

MOST_CATEGORIES, MOST_COLUMNS = 2000, 250
# Significant digits, for a number whose precision is to be found and for any. A float64 carries 15.
FOUND_DIGITS, MOST_DIGITS = 14, 15
DAY = 86400.0


@dataclass(frozen=True)
class Lattice:
    """The evenly spaced values of one column: position k stands for the value k * step.

    The positions from `first` to `last` are within the column's bounds. The next one, `gap`, stands for a missing
    value.
    """

    name: str
    column: Column
    step: float

    @cached_property
    def steps(self) -> list[float]:
        """The step sizes that the schema allows, from the finest to the coarsest."""
        return _steps(self.column)

    @property
    def is_ordered(self) -> bool:
        return self.column.type != "category"

    @cached_property
    def first(self) -> int:
        return math.ceil(round(self.column.bounds[0] / self.step, 3)) if self.is_ordered else 0

    @cached_property
    def last(self) -> int:
        if not self.is_ordered:
            return self.column.width - 1
        return max(self.first, math.floor(round(self.column.bounds[1] / self.step, 3)))

    @property
    def gap(self) -> int:
        """The position that stands for a missing value."""
        return self.last + 1

    @property
    def decimals(self) -> int:
        return max(0, round(-math.log10(self.step)))

    def positions(self, values: Floats) -> Floats:
        """Maps values to their nearest positions within the bounds, and NaN to `gap`."""
        return np.where(np.isnan(values), self.gap, np.rint(values / self.step).clip(self.first, self.last))

    def values(self, positions: Floats) -> Floats:
        """Maps positions to their values, and `gap` to NaN."""
        return np.where(positions == self.gap, np.nan, (self.in_bounds(positions) * self.step).round(self.decimals))

    def place(self, value: float) -> float:
        """Returns a value's position, which is fractional if it lies between two. Only float rounding is ignored."""
        place = value / self.step
        return float(np.rint(place)) if math.isclose(place, np.rint(place), rel_tol=2**-51) else place

    def in_bounds(self, positions: Floats) -> Floats:
        """Moves `first` and `last` to their neighbours if they lie slightly beyond a bound, as rounding allows."""
        if not self.is_ordered:
            return positions
        low, high = map(self.place, self.column.bounds)
        return np.where(positions == self.gap, positions, np.maximum(positions.clip(max=high // 1), math.ceil(low)))

    def precisions(self, values: Floats) -> Floats:
        """Returns, for each value, the index in `steps` of the coarsest step that can represent it.

        Values that say nothing about precision get the index `len(steps)`: missing ones, zero, and the bounds to which
        values are clamped.
        """
        finest, found = np.rint(values / self.steps[0]), np.zeros(len(values))
        for step in self.steps[1:]:
            found += finest % round(step / self.steps[0]) == 0
        silent = [0, *self.column.bounds] if self.is_ordered else []
        return np.where(np.isnan(values) | np.isin(values, silent), len(self.steps), found)

    def at_precision(self, counts: Floats, least: float) -> Self:
        """Returns a copy at the finest step that more than `least` values need, given the counts of `precisions`."""
        needed = [step for step, count in zip(self.steps, counts, strict=False) if count > least]
        return replace(self, step=needed[0] if needed else self._usual_step)

    @property
    def _usual_step(self) -> float:
        """The default step: whole days if the bounds are dates, and otherwise one that gives 1000 steps or more."""
        if not self.is_ordered:
            return self.step
        low, high = self.column.bounds
        if self.column.type == "datetime" and low % DAY == 0:
            return self.steps[-1]
        return max([step for step in self.steps if 1000 * step <= high - low], default=self.steps[0])


def _steps(column: Column) -> list[float]:
    if column.type == "category":
        return [1.0]
    low, high = column.bounds
    if column.type == "datetime":
        return [1.0, *(step for step in (60.0, DAY) if step <= high - low)]
    digits = math.floor(math.log10(max(-low, high))) + 1
    decimals = 0 if column.type == "integer" else column.decimals
    if decimals is not None:
        return [10.0 ** max(-decimals, digits - MOST_DIGITS)]
    finest, coarsest = max(digits - FOUND_DIGITS, -300), min(0, math.floor(math.log10(high - low)))
    return [10.0**power for power in range(finest, max(finest, coarsest) + 1)]


def lattices_of(schema: Schema) -> list[Lattice]:
    """Returns each modelled column's finest lattice. It refuses a schema too large to model, before any allocation."""
    columns = schema.inputs()
    if not 0 < len(columns) <= MOST_COLUMNS:
        raise InputError(
            f"The schema has {len(columns)} columns to model, but a synthetic table needs from 1 to {MOST_COLUMNS}. "
            "Columns of type id, and those that the schema leaves out, are not modelled."
        )
    for name, column in columns.items():
        if column.width > MOST_CATEGORIES:
            raise InputError(
                f"Column {name!r} has {column.width:,} categories, which looks like an id; the most is "
                f'{MOST_CATEGORIES:,}. Give it type = "id" to have it made afresh, group its values, or leave it out.'
            )
    return [Lattice(name, column, _steps(column)[0]) for name, column in columns.items()]
