"""Rows of a table, as the schema encodes them: categories one-hot, and numbers beside a flag for a gap."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tabir_audit.spaces.space import Cells, onto_simplex
from tabir_core.data.schema import Column, Schema
from tabir_ingest.write_table import csv_bytes

# A number is right if it is within this share of its column's bounds.
TOLERANCE = 0.025
DISCRETENESS = 2.0


class Table(Cells):
    def __init__(self, schema: Schema, labels: Sequence[str]) -> None:
        self.columns = schema.inputs(labels)
        self._widths = [column.width for column in self.columns.values()]
        starts = dict(zip(self.columns, accumulate([0, *self._widths]), strict=False))
        self.point_shape, self.size = (sum(self._widths),), len(self.columns)
        self._is_number = torch.zeros(self.point_shape, dtype=torch.bool)
        self._is_number[[starts[name] for name, c in self.columns.items() if c.type != "category"]] = True

    def _parts(self, rows: Tensor) -> list[tuple[Column, Tensor]]:
        return list(zip(self.columns.values(), rows.split(self._widths, -1), strict=True))

    def constrain(self, points: Tensor) -> Tensor:
        def held(column: Column, part: Tensor) -> Tensor:
            inside = part.clamp(0, 1)
            if column.type != "category":
                return inside
            return torch.where(inside.sum(-1, keepdim=True) > 1, onto_simplex(part), inside)  # all zero is a gap

        return torch.cat([held(*part) for part in self._parts(points)], -1)

    def prior(self, points: Tensor) -> Tensor:
        return DISCRETENESS * (points * (1 - points) * ~self._is_number.to(points.device)).abs().sum(-1)

    def inputs(self, points: Tensor) -> Tensor:
        return torch.where(self._is_number.to(points.device), 2 * points - 1, points)

    def points(self, inputs: Tensor) -> Tensor:
        return torch.where(self._is_number.to(inputs.device), (inputs + 1) / 2, inputs)

    def settle(self, points: Tensor) -> Tensor:
        return self.points(self.encode(self.values(self.inputs(self.constrain(points))))).to(points.dtype)

    def values(self, rows: Tensor) -> Tensor:
        """One for each column: a number in its own units, a category's position, or NaN for a gap."""

        def value(column: Column, part: Tensor) -> Tensor:
            if column.type == "category":
                return torch.where(part.amax(-1) > 1 - part.sum(-1), part.argmax(-1).double(), math.nan)
            low, high = column.bounds
            number = low + (part[..., 0] + 1) / 2 * (high - low)
            return torch.where(part[..., 1] > 0.5, math.nan, number.round() if column.type == "integer" else number)

        return torch.stack([value(*part) for part in self._parts(rows.double())], -1)

    def encode(self, values: Tensor) -> Tensor:
        def part(column: Column, value: Tensor) -> Tensor:
            if column.type == "category":
                return value[..., None] == torch.arange(column.width, device=value.device)
            low, high = column.bounds
            return torch.stack([((2 * value - low - high) / (high - low)).nan_to_num(0), value.isnan()], -1)

        return torch.cat(
            [part(*pair).float() for pair in zip(self.columns.values(), values.unbind(-1), strict=True)], -1
        )

    def wrong(self, guess: Tensor, records: Tensor) -> Tensor:
        slack = [0 if c.type == "category" else TOLERANCE * (c.bounds[1] - c.bounds[0]) for c in self.columns.values()]
        guessed, true = self.values(guess), self.values(records)
        return ~(((guessed - true).abs() <= torch.tensor(slack)) | (guessed.isnan() & true.isnan()))

    def luck(self, guess: Tensor, record: Tensor, others: Tensor) -> float:
        """A cell that is right counts for more, the fewer other rows or random values would be as close."""
        guessed, wrong = self.values(guess), self.wrong(guess, record[None])[0]
        gaps, theirs = (self.values(record) - guessed).abs().nan_to_num(0), self.values(others)
        as_close = (((theirs - guessed).abs() <= gaps + 1e-9) | (theirs.isnan() & guessed.isnan())).sum(0)
        at_random = [
            _chance(*cell) for cell in zip(self.columns.values(), guessed.tolist(), gaps.tolist(), strict=True)
        ]
        chances = (as_close + torch.tensor(at_random)) / (len(others) + 1)
        return float(chances.maximum(torch.tensor(at_random))[~wrong].prod()) * math.comb(self.size, int(wrong.sum()))

    def blend(self, records: Tensor) -> Tensor:
        """The commonest category, and the median number."""
        return self.inputs(
            self.settle(self.points(torch.where(self._is_number, records.median(0).values, records.mean(0))))
        )

    def spell(self, record: Tensor) -> list[str]:
        return [
            column.spell(value)
            for column, value in zip(self.columns.values(), self.values(record).tolist(), strict=True)
        ]

    def files(self, guesses: Tensor) -> tuple[Tensor, dict[str, bytes]]:
        return self.values(guesses), {"reconstruction.csv": csv_bytes([list(self.columns), *map(self.spell, guesses)])}


def _chance(column: Column, value: float, gap: float) -> float:
    if column.type == "category":
        return 1 / column.width
    low, high = column.bounds
    if not low < value < high:  # a gap, or a bound, is where a guess that knows nothing ends up
        return 0.5
    return min(1.0, (2 * gap + (column.type == "integer")) / (high - low) + 1e-5)
