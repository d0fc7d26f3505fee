"""Draws each column's bin from the chain, and then a value in that bin from the column's histogram."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tabir_core.data.schema import Schema
from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.conditions import Condition, all_hold
from tabir_tasks.synthesis.generator import Generator
from tabir_tasks.synthesis.lattice import Lattice
from tabir_tasks.synthesis.marginals.chain import Chain, pick
from tabir_tasks.synthesis.marginals.queries import Ints


class Cells(NamedTuple):
    """One column's histogram. A cell is a run of positions that are all equally likely.

    Attributes:
        starts: Each cell's first position.
        widths: Each cell's number of positions.
        mass: Each cell's share of the rows.
        bins: The model's bin that each cell belongs to.
    """

    starts: Floats
    widths: Floats
    mass: Floats
    bins: Ints

    def given(self, conditions: Sequence[Condition], column: int) -> "Cells":
        """Returns the cells split where the conditions change, with no mass where the conditions fail."""
        edges = [condition.edges for condition in conditions if condition.column == column]
        starts = np.unique(np.concatenate([self.starts, *edges]).clip(self.starts[0], self.starts[-1]))
        whole, widths = self.starts.searchsorted(starts, "right") - 1, np.r_[np.diff(starts), 1]
        mass = self.mass[whole] * widths / self.widths[whole] * all_hold(conditions, column, starts)
        return Cells(starts, widths, mass, self.bins[whole])

    def draw(self, bins: Ints, rng: np.random.Generator) -> Floats:
        """Samples one position from each of the given bins."""
        cells = np.zeros(len(bins), np.int64)
        for each in np.unique(self.bins[self.mass > 0]):
            own, rows = np.flatnonzero(self.bins == each), np.flatnonzero(bins == each)
            cells[rows] = rng.choice(own, len(rows), p=self.mass[own] / self.mass[own].sum())
        return np.asarray(self.starts[cells] + np.floor(rng.random(len(bins)) * self.widths[cells]))


class Marginals(Generator):
    """A generator that was fitted to noisy marginals."""

    method = "marginals"

    def __init__(self, schema: Schema, tensors: Mapping[str, Tensor]) -> None:
        """Builds the generator and validates the tensors, since a site receives them from its coordinator."""
        super().__init__(schema, tensors)
        self._cells = [_cells(lattice, tensors, at) for at, lattice in enumerate(self.lattices)]
        self._chain = Chain([int(cells.bins.max()) + 1 for cells in self._cells], tensors["weights"])
        if sum(self._chain.sizes) > len(tensors["weights"]) or not tensors["weights"].abs().max() < 1e30:
            raise ValueError("the weights do not fit the bins")

    def propose(self, rows: int, conditions: Sequence[Condition], rng: np.random.Generator) -> Floats:
        """Draws each column so that it meets its conditions, and accepts a row by how likely that was anyway."""
        drawn, positions = torch.zeros(rows, len(self._cells), dtype=torch.int32), np.empty((rows, len(self._cells)))
        likelihood = np.ones(rows)
        for column, cells in enumerate(self._cells):
            allowed = cells.given(conditions, column)
            share = np.bincount(allowed.bins, allowed.mass) / np.bincount(cells.bins, cells.mass).clip(1e-300)
            chances = self._chain.probabilities(drawn, column) * torch.from_numpy(share).float()
            likelihood *= chances.sum(1).numpy()
            drawn[:, column] = bins = pick(chances, rng)
            positions[:, column] = allowed.draw(bins.numpy(), rng)
        return positions[rng.random(rows) * likelihood.max() < likelihood] if conditions else positions


def _cells(lattice: Lattice, tensors: Mapping[str, Tensor], column: int) -> Cells:
    """Reads and validates one column's cells. The last is for missing values, and what follows it is padding."""
    starts, mass, bins = (tensors[name][column].numpy() for name in ("starts", "mass", "bins"))
    size = int(np.argmax(starts == lattice.gap)) + 1
    cells = Cells(starts[:size], np.r_[np.diff(starts[:size]), 1], mass[:size], bins[:size].astype(np.int64))
    is_whole = (cells.starts[0], cells.starts[-1]) == (lattice.first, lattice.gap) and not (cells.widths % 1).any()
    if not (
        is_whole and cells.widths.min() >= 1 and mass.min() >= 0 and bins.min() >= 0 and 0.5 < cells.mass.sum() < 2
    ):
        raise ValueError(f"the cells of {lattice.name!r} do not fit the schema")
    return cells
