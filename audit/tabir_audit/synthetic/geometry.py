"""Computes distances between sets of points in blocks, so that memory does not grow with the product of the sizes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.neighbors import NearestNeighbors

from tabir_audit.samples import Floats, Positions

# Numbers in a block: few enough to stay in the processor's cache.
BLOCK = 1 << 16


class Neighbours(NamedTuple):
    """The nearest neighbours of some points, with a row for each point and the nearest first."""

    distances: Floats
    positions: Positions


def nearest(points: NDArray[Any], among: NDArray[Any], k: int) -> Neighbours:
    """Finds each point's `k` nearest neighbours in `among`, or all of `among` if it has fewer."""
    centre = np.median(among, axis=0)  # far from the origin, distances would be lost to rounding
    search = NearestNeighbors(n_neighbors=min(k, len(among)), algorithm="brute").fit(among - centre)
    return Neighbours(*search.kneighbors(points - centre))


def blocks(rows: int, width: int, size: int = BLOCK) -> Iterator[slice]:
    """Cuts `rows` rows of `width` numbers into slices of about `size` numbers."""
    step = max(1, size // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def squared_distances(points: Floats, others: Floats) -> Iterator[Floats]:
    """Yields the squared distances from each point in turn to all of `others`."""
    lengths = np.square(others).sum(1)
    for block in blocks(len(points), len(others), 16 * BLOCK):
        squares = -2 * points[block] @ others.T
        squares += lengths
        squares += np.square(points[block]).sum(1, keepdims=True)
        yield from squares
