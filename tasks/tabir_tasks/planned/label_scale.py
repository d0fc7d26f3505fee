"""The mean and the deviation of a numeric label, from its noised shares on a grid.

Noise puts some rows at every point, even at a bound that is far too wide. So only what stands well above it counts.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tabir_tasks.planned.distributions import Floats, anchor_of
from tabir_tasks.planned.layout import Variable

# In deviations of the noise: a tail that noise seldom makes, one that it never does, and a real peak.
TAIL, SURE_TAIL, PEAK = 3.0, 9.0, 3.5
# A label's range is at most this many times the sure range wider, on each side.
REACH = 2.0
# For a label that is mostly zero, residuals count in full up to this many times the mean of its other values.
CLIP_OF_THE_OTHERS = 1.5


class LabelScale(NamedTuple):
    """`least_clip` is in deviations. It keeps a label that is mostly zero from having all its other values clipped."""

    mean: float
    deviation: float
    least_clip: float = 0.0


def is_mostly_zero(variable: Variable, grid: Floats, shares: Floats) -> bool:
    """Returns whether most rows are at zero or, if that is out of bounds, at the lower bound. Claims and costs are."""
    return bool(shares[abs(grid - anchor_of(variable)).argmin()] > 0.5)


def scale_of(variable: Variable, grid: Floats, shares: Floats, noise: float) -> LabelScale:
    """Returns the label's scale. `noise` is the deviation of that on each share."""
    if is_mostly_zero(variable, grid, shares) and (scale := _scale_of_the_others(grid, shares, noise)):
        return scale
    first, last = _inside(shares, min(0.35, SURE_TAIL * noise + 0.01))
    cell = np.diff(grid)[max(0, first - 1) : last + 1].min()
    reach = REACH * max(grid[last] - grid[first], cell)
    tail = min(0.25, TAIL * noise + 0.002)
    low, high = grid[_inside(shares, tail)].clip(grid[first] - reach, grid[last] + reach)
    values = grid.clip(low, high)
    mean = shares @ values
    if_normal = (high - low) / (2 * NormalDist().inv_cdf(1 - tail))
    return LabelScale(mean, max(math.sqrt(shares @ (values - mean) ** 2), if_normal, cell / 2))


def _scale_of_the_others(grid: Floats, shares: Floats, noise: float) -> LabelScale | None:
    """Returns the scale from the rows that are not at the commonest point, or None if the noise hides them."""
    zero = grid[shares.argmax()]
    others = np.where(grid == zero, 0, shares)
    peak = int(others.argmax())
    if others[peak] < max(PEAK * noise, 1e-6):
        return None
    near = slice(max(0, peak - 1), peak + 2)
    weights = np.where(others[near] > noise, others[near], 0)
    distance = np.average(grid[near] - zero, weights=weights)
    size = np.average(abs(grid[near] - zero), weights=weights)
    deviation = size * math.sqrt(others.sum())
    return LabelScale(zero + weights.sum() * distance, deviation, CLIP_OF_THE_OTHERS * size / deviation)


def _inside(shares: Floats, tail: float) -> list[int]:
    """Returns the positions of the two points that have this share of the rows beyond them."""
    return [min(int(at), len(shares) - 1) for at in np.searchsorted(shares.cumsum(), [tail, 1 - tail])]
