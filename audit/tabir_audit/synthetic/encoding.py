"""Encodes rows as points, so that distances and densities mean something. It is fitted to what the attacker has."""

from collections.abc import Callable, Sequence

import numpy as np

from tabir_audit.samples import Floats

# A column with more categories than this shares so many coordinates among them.
WIDEST = 12
# Beyond so many deviations, a value is only far away. Further out it would drown the other columns in rounding.
FARTHEST = 1e3

Coder = Callable[[Floats], Floats]


class Encoding:
    """Maps rows to points. One standard deviation, another category or a missing value adds about 1 to a distance."""

    def __init__(self, synthetic: Floats, reference: Floats, is_category: Sequence[bool]) -> None:
        self._coders = [
            (_categories if flag else _numbers)(*pair)
            for flag, *pair in zip(is_category, synthetic.T, reference.T, strict=True)
        ]

    def __call__(self, values: Floats) -> Floats:
        return np.hstack([coder(column) for coder, column in zip(self._coders, values.T, strict=True)])


def _numbers(synthetic: Floats, reference: Floats) -> Coder:
    """Fits a coder that standardises a number, and flags missing values if the column has any."""
    known = np.concatenate([synthetic, reference])
    has_gaps = np.isnan(known).any()
    present = known[~np.isnan(known)]
    centre = np.median(present) if len(present) else 0.0
    # The authors standardise by the synthetic rows, but a poor generator's spread can be anything.
    scale, real = _deviation(synthetic), _deviation(reference)
    if real and not real / 3 < scale < real * 3:
        scale = real

    def code(values: Floats) -> Floats:
        standard = np.nan_to_num((values - centre) / (scale or 1)).clip(-FARTHEST, FARTHEST)
        return np.column_stack([standard, np.isnan(values)] if has_gaps else [standard])

    return code


def _deviation(values: Floats) -> float:
    present = values[~np.isnan(values)]
    return float((present - present[0]).std()) if len(present) else 0.0  # exactly 0 for a constant


def _categories(synthetic: Floats, reference: Floats) -> Coder:
    """Fits a coder for categories. Missing is one more, and one that the attacker has not seen lies at the origin."""
    seen = np.unique(np.concatenate([synthetic, reference]))
    # Where there are too few coordinates for one each, random directions are roughly at right angles too.
    corners = np.eye(len(seen)) if len(seen) <= WIDEST else np.random.default_rng(0).normal(size=(len(seen), WIDEST))
    corners = corners / np.linalg.norm(corners, axis=1, keepdims=True) / np.sqrt(2)

    def code(values: Floats) -> Floats:
        at = np.searchsorted(seen, values).clip(max=len(seen) - 1)
        return np.where(np.isclose(seen[at], values, 0, 0, equal_nan=True)[:, None], corners[at], 0.0)

    return code
