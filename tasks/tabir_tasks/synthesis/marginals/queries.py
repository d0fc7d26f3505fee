"""The marginal queries that the coordinator sends in a round, and how a site counts its rows for them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabir_core.tensors import Spec, Tensors
from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.lattice import MOST_DIGITS, Lattice

Ints = NDArray[np.int64]

# A column's cells can be grouped in this many ways, from the coarsest.
LEVELS = 7
# One level more groups a column's values by how many digits they have.
PRECISION = LEVELS
CELLS = 1024
# Of a column of numbers, and of all columns together, since the model has a weight for every two.
FEWEST_BINS, MOST_BINS, ALL_BINS = 8, 32, 1200


class Query(NamedTuple):
    """A two-way marginal: the table of two columns' groups at one level. A column with itself is its histogram."""

    level: int
    one: int
    other: int


@dataclass(frozen=True)
class Room:
    """The sizes of a round's messages, which follow from the schema alone.

    Attributes:
        cells: The most cells that any column's histogram may have.
        bins: For each column, the most bins that the model tells apart.
    """

    cells: int
    bins: tuple[int, ...]

    @classmethod
    def of(cls, lattices: Sequence[Lattice]) -> Self:
        most = min(MOST_BINS, max(FEWEST_BINS, ALL_BINS // len(lattices)))
        bins = (min(each.gap - each.first + 1, most if each.is_ordered else 2 * most) for each in lattices)
        return cls(max(CELLS if each.is_ordered else each.gap + 1 for each in lattices), tuple(bins))

    @property
    def columns(self) -> int:
        return len(self.bins)

    @property
    def queries(self) -> int:
        """The most queries that a plan can hold."""
        return math.comb(self.columns, 2) + 2 * self.columns

    @property
    def counts(self) -> int:
        """The length of a site's answer: enough for every histogram and its digits, or every pair at its finest."""
        return max(
            self.columns * (self.cells + MOST_DIGITS), (sum(self.bins) ** 2 - sum(b * b for b in self.bins)) // 2
        )

    @property
    def plan(self) -> dict[str, Spec]:
        """The layout of a broadcast `Plan`."""
        return {
            "cuts": Spec((self.columns, self.cells - 1), torch.float64),
            "groups": Spec((self.columns, LEVELS, self.cells), torch.int32),
            "queries": Spec((self.queries, 3), torch.int32),
            "shares": Spec((self.queries,), torch.float64),
        }

    @property
    def generator(self) -> dict[str, Spec]:
        """The layout of the finished generator."""
        return {
            "rows": Spec((), torch.int64),
            "steps": Spec((self.columns,), torch.float64),
            "starts": Spec((self.columns, self.cells), torch.float64),
            "mass": Spec((self.columns, self.cells), torch.float64),
            "bins": Spec((self.columns, self.cells), torch.int32),
            "weights": Spec((sum(self.bins), sum(self.bins)), torch.float32),
        }


@dataclass(frozen=True)
class Plan:
    """The queries of one round.

    Attributes:
        cuts: For each column, the values at which one cell ends and the next begins.
        groups: For each column, each cell's group at each level.
        shares: Each query's share of the round's budget.
    """

    cuts: Sequence[Floats]
    groups: Sequence[Ints]
    shares: Mapping[Query, float]

    def tensors(self, room: Room) -> Tensors:
        """Returns the plan as tensors, padded to the layout `room.plan`."""
        sent = Tensors({name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in room.plan.items()})
        for at, (cuts, groups) in enumerate(zip(self.cuts, self.groups, strict=True)):
            sent["cuts"].numpy()[at] = np.pad(cuts, (0, room.cells - 1 - len(cuts)), "edge")
            sent["groups"].numpy()[at] = np.pad(groups, ((0, 0), (0, room.cells - groups.shape[1])), "edge")
        sent["queries"].numpy()[: len(self.shares)] = list(self.shares)
        sent["shares"].numpy()[: len(self.shares)] = list(self.shares.values())
        return sent


class Questions:
    """A broadcast plan, sanitised so that the counts have an L2 sensitivity of at most 1.

    Whatever the plan holds, a row falls in one cell of each table, no two tables overlap, and the squares of their
    weights add up to at most one.
    """

    SENSITIVITY = 1.0

    def __init__(self, plan: Mapping[str, Tensor], lattices: Sequence[Lattice], room: Room) -> None:
        self._lattices, self._room = lattices, room
        self._cuts = np.sort(plan["cuts"].numpy())
        self._groups = plan["groups"].numpy().clip(0, room.cells - 1)
        self._sizes = np.column_stack([self._groups.max(2) + 1, [len(each.steps) + 1 for each in lattices]]).tolist()
        self._queries = plan["queries"].numpy().clip(0, [PRECISION, room.columns - 1, room.columns - 1]).tolist()
        shares = np.nan_to_num(plan["shares"].numpy()).clip(0, 1)
        self._weights = np.sqrt(shares / max(1.0, shares.sum())).tolist()

    def __iter__(self) -> Iterator[tuple[Query, float, slice]]:
        """Yields each query that there is room for, with its weight and its place among the counts."""
        start = 0
        for (level, one, other), weight in zip(self._queries, self._weights, strict=True):
            size = self._sizes[one][level] * (1 if one == other else self._sizes[other][level])
            if weight and start + size <= self._room.counts:
                yield Query(level, one, other), weight, slice(start, start := start + size)

    def count(self, columns: Floats, shares: Floats) -> Tensor:
        """Returns all the queries' weighted counts as one vector, without noise.

        `columns` holds each column's values, and `shares` each row's weight.
        """

        @cache
        def cells(column: int) -> NDArray[np.int16]:
            return np.asarray(self._cuts[column].searchsorted(columns[column], "right"), np.int16)  # NaN sorts last

        @cache
        def groups(column: int, level: int) -> NDArray[np.int16]:
            if level < PRECISION:
                return np.asarray(self._groups[column, level], np.int16)[cells(column)]
            return self._lattices[column].precisions(columns[column]).astype(np.int16)

        counts = np.zeros(self._room.counts)
        for (level, one, other), weight, place in self:
            found = groups(one, level).astype(np.intp)
            if one != other:
                found *= self._sizes[other][level]
                found += groups(other, level)
            counts[place] = weight * np.bincount(found, shares, place.stop - place.start)
        return torch.from_numpy(counts)

    def read(self, counts: Floats, deviation: float, public_rows: int) -> dict[Query, "Answer"]:
        """Splits the summed `counts` into an answer for each query, as shares of the rows that were counted.

        `deviation` is that of the noise on each count.
        """
        tables = [(query, counts[place] / weight, (deviation / weight) ** 2) for query, weight, place in self]
        # Every table adds up to the number of rows, which changes as sites come and go.
        rows = np.average([table.sum() for _, table, _ in tables], weights=[1 / (len(t) * v) for _, t, v in tables])
        rows_variance = 1 / sum(1 / (len(table) * variance) for _, table, variance in tables)
        rows = max(rows, min(public_rows, 3 * math.sqrt(rows_variance)))
        return {query: Answer(table / rows, variance / rows**2) for query, table, variance in tables}


class Answer(NamedTuple):
    """A table, flattened, and the variance of the noise in each of its cells."""

    table: Floats
    variance: float

    def __or__(self, other: "Answer") -> "Answer":
        """Combines two answers to one query, weighted by their precision."""
        gain = self.variance / (self.variance + other.variance)
        return Answer(self.table + gain * (other.table - self.table), gain * other.variance)
