"""What a job asks about a table, as sums to which one row adds at most 1 each."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from tabir_core.data.schema import Column
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.tensors import Tensors

MOST_CELLS = 100_000


@dataclass(frozen=True)
class Axis:
    """A column's categories, or its range in equal bins. One more cell counts its gaps."""

    name: str
    column: Column
    # Among the schema's modelled columns.
    position: int
    # Of the bins. Those of integers lie halfway between them.
    edges: Tensor | None

    @classmethod
    def of(cls, name: str, column: Column, position: int, bins: int) -> "Axis":
        if column.type == "category":
            return cls(name, column, position, None)
        low, high = column.bounds
        if column.type != "integer":
            return cls(name, column, position, torch.linspace(low, high, bins + 1, dtype=torch.float64))
        low, high = math.floor(low), math.ceil(high)
        starts = torch.arange(low, high + 1, math.ceil((high - low + 1) / bins), dtype=torch.float64)
        return cls(name, column, position, torch.cat([starts, starts.new_tensor([high + 1])]) - 0.5)

    @property
    def size(self) -> int:
        return self.column.width + 1 if self.edges is None else len(self.edges)

    def cells(self, rows: Tensor) -> Tensor:
        values = rows[:, self.position].contiguous()
        found = (
            values.nan_to_num(0).long() if self.edges is None else torch.bucketize(values, self.edges[1:-1], right=True)
        )
        return torch.where(values.isnan(), self.size - 1, found)

    def scaled(self, rows: Tensor) -> Tensor:
        low, high = self.column.bounds
        return ((2 * rows[:, self.position] - low - high) / (high - low)).clamp(-1, 1)

    @property
    def labels(self) -> list[str]:
        """Without the cell for gaps."""
        if self.edges is None:
            return self.column.categories
        inset, edges = 0.5 * (self.column.type == "integer"), self.edges.tolist()
        ends = ([self.column.spell(low + inset), self.column.spell(high - inset)] for low, high in pairwise(edges))
        return [" to ".join(dict.fromkeys(pair)) for pair in ends]


class Questions:
    def __init__(self, job: Job) -> None:
        assert job.schema is not None
        settings, modelled = job.settings.statistics, job.schema.inputs()
        axes = {name: Axis.of(name, column, at, settings.bins) for at, (name, column) in enumerate(modelled.items())}

        def named(spelling: str) -> Axis:
            if job.schema is None or (name := job.schema.name_of(spelling)) not in axes:
                raise InputError(
                    f"{job.path}: [statistics] names {spelling!r}, but the columns are {', '.join(axes):.400}."
                )
            return axes[name]

        chosen = map(named, axes if settings.columns is None else settings.columns)
        self.columns = list({axis.name: axis for axis in chosen}.values())
        self.cross_tables = [[named(name) for name in table] for table in settings.cross_tables]
        self.quantiles = sorted(set(settings.quantiles))
        self.shapes: dict[str, tuple[int, ...]] = {"rows": ()}
        for at, axis in enumerate(self.columns):
            self.shapes |= {f"counts/{at}": (axis.size,)} | (
                {} if axis.edges is None else {f"sum/{at}": (), f"squares/{at}": ()}
            )
        self.shapes |= {f"table/{at}": tuple(axis.size for axis in table) for at, table in enumerate(self.cross_tables)}
        if (cells := sum(map(math.prod, self.shapes.values()))) > MOST_CELLS:
            raise InputError(
                f"{job.path}: [statistics] asks for {cells:,} cells, and the most is {MOST_CELLS:,}. "
                "Lower bins, or cross fewer columns."
            )
        self.sensitivity = len(self.shapes) ** (1 if settings.mechanism == "laplace" else 0.5)

    def sums(self, rows: Tensor, portions: Tensor) -> Tensors:
        sums = Tensors(rows=portions.sum())
        for at, axis in enumerate(self.columns):
            sums[f"counts/{at}"] = axis.cells(rows).bincount(portions, axis.size)
            if axis.edges is not None:
                # Both from -1 to 1, with nothing for a gap.
                x = axis.scaled(rows)
                sums[f"sum/{at}"], sums[f"squares/{at}"] = (portions * x).nansum(), (portions * (2 * x**2 - 1)).nansum()
        for at, table in enumerate(self.cross_tables):
            counts = torch.zeros(self.shapes[f"table/{at}"], dtype=torch.float64)
            sums[f"table/{at}"] = counts.index_put_([axis.cells(rows) for axis in table], portions, accumulate=True)
        return sums
