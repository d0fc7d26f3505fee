"""Mode-specific normalisation: a value is one of its column's modes, and for a number an offset within that mode."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.lattice import Lattice

MODES, MOST_FITTED = 10, 10_000
# An offset of one is this many deviations.
REACH = 4
# A mode's centre is saved, so it must stand for several rows. A single value needs this share to be a mode by itself.
FEWEST_ROWS, LEAST_WEIGHT, SPIKE = 10, 0.005, 0.04


@dataclass(frozen=True)
class Modes:
    """One column's modes, measured in positions on its lattice.

    A category, a very common single value and the missing value are modes with no deviation.

    Attributes:
        centres: Each mode's mean.
        deviations: Each mode's standard deviation.
        weights: Each mode's share of the rows.
    """

    centres: Floats
    deviations: Floats
    weights: Floats

    @classmethod
    def fitted(cls, lattice: Lattice, positions: Floats, rng: np.random.Generator) -> Self:
        """Fits the modes to a column: its exact values first, then a Gaussian mixture for the rest."""
        values, counts = np.unique(positions, return_counts=True)
        is_exact = (counts >= max(FEWEST_ROWS, SPIKE * len(positions))) | (values == lattice.gap)
        is_exact |= not lattice.is_ordered
        modes = np.stack([values, np.zeros(len(values)), counts])[:, is_exact]
        if len(rest := positions[~np.isin(positions, values[is_exact])]):
            modes = np.hstack([modes, _gaussians(lattice, rest, rng) * [[1], [1], [len(rest)]]])
        return cls(modes[0], modes[1], modes[2] / modes[2].sum())

    def __len__(self) -> int:
        return len(self.centres)

    def encode(self, positions: Floats, rng: np.random.Generator) -> tuple[NDArray[np.int64], Floats]:
        """Returns each value's mode, drawn by how likely the value is to have come from it, and its offset there."""
        exact, smooth = np.flatnonzero(self.deviations == 0), np.flatnonzero(self.deviations)
        modes, offsets = self.centres[exact].searchsorted(positions), np.zeros(len(positions))
        if len(rest := np.flatnonzero(~np.isin(positions, self.centres[exact]))):
            z = (positions[rest, None] - self.centres[smooth]) / self.deviations[smooth]
            logits = np.log(self.weights[smooth] / self.deviations[smooth]) - z**2 / 2
            chosen = (logits + rng.gumbel(size=z.shape)).argmax(1)
            modes[rest], offsets[rest] = smooth[chosen], (z[np.arange(len(z)), chosen] / REACH).clip(-1, 1)
        return modes, offsets

    def decode(self, lattice: Lattice, modes: NDArray[np.int64], offsets: Floats) -> Floats:
        """Returns the positions that these modes and offsets stand for."""
        centres, deviations = self.centres[modes], self.deviations[modes]
        smooth = np.rint(centres + REACH * deviations * offsets).clip(lattice.first, lattice.last)
        return np.where(deviations > 0, smooth, centres)


def _gaussians(lattice: Lattice, positions: Floats, rng: np.random.Generator) -> Floats:
    """Fits a Gaussian mixture, and returns its centres, deviations and weights as three rows."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import, and drawing rows does not need it
    from sklearn.mixture import GaussianMixture

    if len(positions) < FEWEST_ROWS:
        return np.array([[(lattice.first + lattice.last) / 2], [(lattice.gap - lattice.first) / 2 / REACH], [1.0]])
    sample = rng.permutation(positions)[:MOST_FITTED]
    centre, scale = sample.mean(), max(sample.std(), 1)
    count = min(MODES, len(np.unique(sample)), len(sample) // FEWEST_ROWS)
    # No mode is narrower than rounding, or one could close in on a single value.
    mixture = GaussianMixture(count, reg_covar=1e-6 + 0.1 / scale**2, random_state=int(rng.integers(1 << 31)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit((sample[:, None] - centre) / scale)
    weights = mixture.weights_
    kept = weights >= min(max(LEAST_WEIGHT, FEWEST_ROWS / len(sample)), weights.max())
    found = centre + scale * mixture.means_.ravel(), scale * np.sqrt(mixture.covariances_.ravel())
    return np.asarray(np.stack([*found, weights / weights[kept].sum()])[:, kept])
