"""Estimates one column's distribution adaptively: each round splits the heavy cells and merges the light ones."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.lattice import Lattice
from tabir_tasks.synthesis.marginals.queries import CELLS, LEVELS, Answer, Ints

FIRST_CELLS = 16
# Of the smoothing among the first cells, in cells.
BANDWIDTH = 1.5
# Noise hardly ever reaches this many deviations.
CERTAIN = 3.5
# A cell is worth measuring alone if it holds this many deviations of the noise, this share of the rows, and this
# many of them. The last two matter where there is little noise or none.
SIGNAL, LEAST_MASS, FEWEST_ROWS = 4.0, 1 / 256, 10
# A cell this much denser than those beside it may hold a single common value, and is split this finely to find it.
PEAK, PEAK_PARTS = 2.0, 256


@dataclass(frozen=True)
class Histogram:
    """A noisy histogram of one column, whose cells may differ in width.

    Attributes:
        lattice: The column's lattice.
        starts: Each cell's first position. The last cell is for missing values.
        mass: Each cell's share of the rows.
        variance: The variance of each estimate in `mass`.
    """

    lattice: Lattice
    starts: Floats
    mass: Floats
    variance: Floats

    @classmethod
    def unseen(cls, lattice: Lattice) -> Self:
        """Returns the uniform histogram from which measuring starts.

        It has a cell for each category, or else equal cells and one more for each place where spikes are usual: zero
        and the bounds.
        """
        first, last, gap = lattice.first, lattice.last, lattice.gap
        if lattice.is_ordered and gap - first > 2 * FIRST_CELLS:
            starts = np.r_[np.linspace(first, gap, FIRST_CELLS + 1).round(), first + 1, last, 0, 1]
            starts = np.unique(starts.clip(first, gap))
        else:
            starts = np.arange(first, gap + 1.0)
        widths = np.r_[np.diff(starts), 0]
        return cls(lattice, starts, widths / widths.sum(), np.ones(len(starts)))

    @property
    def widths(self) -> Floats:
        return np.diff(self.starts, append=self.starts[-1] + 1)

    def cuts(self, starts: Floats) -> Floats:
        """Returns the boundaries between the cells, in the column's own units.

        The last is as large as possible, so that a value beyond the last position does not count as missing.
        """
        cuts = (starts[1:] - 0.5) * self.lattice.step
        cuts[-1] = np.finfo(float).max
        return cuts

    def first_seen(self, answer: Answer, lattice: Lattice) -> "Histogram":
        """Returns the histogram after its first measurement, on `lattice`.

        That may be coarser than this one, which leaves some cells with no position of their own.
        """
        moved = (-(-self.starts // round(lattice.step / self.lattice.step))).clip(lattice.first, lattice.last)
        starts, cell = np.unique(np.r_[lattice.first, moved[1:-1], lattice.gap], return_inverse=True)
        noisy, variance = totals(cell, answer.table), totals(cell, np.full(len(cell), answer.variance))
        if lattice.is_ordered:
            noisy[:-1] = _smoothed(noisy[:-1], np.diff(starts), variance[:-1])
        return Histogram(lattice, starts, project(noisy, 1.0), variance)

    def zoom(self, deviation: float, rows: int) -> Floats:
        """Returns the starts of the cells to measure next, under noise of that deviation."""
        if not self.lattice.is_ordered:
            return self.starts
        mass, widths, least = self.mass[:-1], self.widths[:-1], max(SIGNAL * deviation, LEAST_MASS, FEWEST_ROWS / rows)
        density = np.pad(mass / widths, 1)
        beside = np.maximum(density[:-2], density[2:])
        is_peak = (density[1:-1] > PEAK * beside) & (mass - beside * widths > 2 * least)
        parts = np.minimum(np.where(is_peak, PEAK_PARTS, mass // least), widths).clip(1)
        # No more new cells than there is room for.
        parts = 1 + ((parts - 1) * min(1, (CELLS - len(self.starts)) / max(1, (parts - 1).sum()))).astype(int)
        split = [
            start + np.arange(count) * width // count
            for start, width, count in zip(self.starts[:-1], widths, parts, strict=True)
            if count > 1
        ]
        pools = runs(np.where(parts > 1, np.inf, mass), least)
        return np.unique(np.concatenate([self.starts[:-1][np.diff(pools, prepend=-1) > 0], *split, self.starts[-1:]]))

    def seen(self, starts: Floats, answer: Answer) -> "Histogram":
        """Returns the histogram updated with the answer for the cells that `zoom` gave.

        Between two starts that the old and the new cells share, one of the two has a single cell. Both tell the total
        there, and the other tells how it is spread.
        """
        shared, pieces = np.r_[np.intersect1d(self.starts, starts), np.inf], []
        for old, new in zip(_between(self.starts, shared), _between(starts, shared), strict=True):
            before, now = self.mass[old], answer.table[new]
            old_total = Answer(before.sum(keepdims=True), self.variance[old].sum())
            new_total = Answer(now.sum(keepdims=True), len(now) * answer.variance)
            (total,), total_variance = old_total | new_total
            if len(now) > 1:
                found, mass = _spread(np.r_[starts[new], starts[new.stop]], now, answer.variance, total)
                pieces.append((found, mass, np.full(len(mass), answer.variance)))
            elif len(before) > 1:
                pieces.append((self.starts[old], project(before, total), self.variance[old]))
            else:
                pieces.append((starts[new], np.array([total]), np.array([total_variance])))
        return Histogram(self.lattice, *map(np.concatenate, zip(*pieces, strict=True)))

    @property
    def has_gaps(self) -> bool:
        """Whether the count of missing values stands out of the noise, so that a complete column stays complete."""
        return bool(self.mass[-1] > CERTAIN * np.sqrt(self.variance[-1]))

    def distribution(self) -> Floats:
        """Returns the cells' probabilities. A total under one is scaled up, so that an empty cell stays empty."""
        mass = (self.mass if self.has_gaps else self.mass[:-1]).clip(0)
        mass = mass / mass.sum() if 0 < mass.sum() < 1 else project(mass, 1.0)
        return np.pad(mass, (0, len(self.mass) - len(mass)))

    def levels(self, most: int) -> Ints:
        """Returns each cell's group at each level of coarseness.

        The finest level has at most `most` groups, which are the generator's bins. Each level before it joins those
        into groups of twice the mass.
        """
        mass = self.distribution()
        # Categories are grouped with others about as common. The gap stays alone unless it is empty.
        order = np.argsort(-mass[:-1], kind="stable") if not self.lattice.is_ordered else np.arange(len(mass) - 1)
        least = 0.0 if len(order) < most else 1 / 1024
        while (bins := runs(mass[order], least)).max() + 1 >= most:
            least *= 1.1
        coarser = [runs(totals(bins, mass[order]), 0.7 / 2 ** (level + 1))[bins] for level in range(LEVELS - 1)]
        groups = np.zeros((LEVELS, len(mass)), np.int64)
        groups[:, order] = [*coarser, bins]
        groups[:, -1] = groups.max(1) + self.has_gaps
        return groups


def totals(groups: Ints, values: Floats) -> Floats:
    """Returns the sum of the values in each group."""
    return np.bincount(groups, values).astype(np.float64)


def runs(mass: Floats, least: float) -> Ints:
    """Groups neighbouring cells into runs of the `least` mass or more, and returns each cell's run.

    A cell that reaches that mass by itself stands alone.
    """
    groups, group, held = np.empty(len(mass), np.int64), 0, 0.0
    for at, own in enumerate(mass.tolist()):
        if at and (held >= least or (own >= least and (held >= least / 4 or own == np.inf))):
            group, held = group + 1, 0.0
        groups[at], held = group, held + own
    return groups


def project(noisy: Floats, total: float) -> Floats:
    """Projects onto the non-negative vectors with this total: all values are lowered alike, and cut off at zero."""
    ranked = np.sort(noisy)[::-1]
    lowered = ((ranked.cumsum() - max(total, 0)) / np.arange(1, len(ranked) + 1)).max()
    return np.asarray(np.maximum(noisy - lowered, 0))


def _smoothed(noisy: Floats, widths: Floats, variance: Floats) -> Floats:
    """Shrinks the cells towards their neighbours' density, as far as noise explains the difference (James-Stein)."""
    is_wide = widths > widths.max() / 4
    place = np.cumsum(is_wide)
    near = np.exp(-(np.subtract.outer(place, place) ** 2) / (2 * BANDWIDTH**2)) * is_wide
    smooth = widths * (near @ noisy) / (near @ widths)
    scores = (noisy - smooth) / np.sqrt(variance)
    # A narrow cell is there for a spike, which is either plain to see or not there.
    kept = np.where(is_wide, 1 - 1 / max(1, np.mean(scores[is_wide] ** 2)), 0)
    return np.where(np.abs(scores) > CERTAIN, noisy, smooth + kept * (noisy - smooth))


def _spread(edges: Floats, noisy: Floats, variance: float, total: float) -> tuple[Floats, Floats]:
    """Returns the starts and masses of a split cell's parts.

    Where most are lost in the noise, only those that stand out of it are believed, and the others share the rest
    evenly.
    """
    deviation = np.sqrt(variance)
    if total > deviation * len(noisy):
        return edges[:-1], project(noisy, total)
    stands_out = noisy > deviation * (1 + np.sqrt(2 * np.log(len(noisy))))
    kept = np.flatnonzero(stands_out | np.r_[True, stands_out[:-1]])
    rest = np.diff(np.r_[edges[kept], edges[-1]]) * ~stands_out[kept]
    left = max(0.0, total - noisy[stands_out].sum())
    return edges[kept], np.where(stands_out[kept], noisy[kept], left * rest / max(1.0, rest.sum()))


def _between(starts: Floats, bounds: Floats) -> list[slice]:
    return [slice(low, high) for low, high in pairwise(starts.searchsorted(bounds))]
