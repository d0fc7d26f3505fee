"""Two exact methods that turn uniform 64-bit words into standard normal float64s. Both reach past 9.4 deviations."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]
Words = NDArray[np.int64]

LAYERS = 2048
# Few enough for all their temporaries to stay in the processor's cache.
BLOCK = 1 << 14


def box_muller(words: Tensor) -> Tensor:
    """Returns one normal for each of an even number of words. The method has no branch, which suits a GPU."""
    radius, angle = (normals := words.double()).chunk(2)
    radius.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
    cosine = angle.mul_(math.pi * 2.0**-63).cos()
    angle.sin_().mul_(radius)
    radius.mul_(cosine)
    return normals


def ziggurat(count: int, draw: Callable[[int], Words]) -> Floats:
    """Returns `count` normals by the ziggurat method (Marsaglia and Tsang, 2000), from the words that `draw` gives.

    Layers of equal area cover the density. A word's low bits choose a layer, and its high bits a point along it. This
    is faster than Box-Muller on a CPU, since most points need no logarithm.
    """
    edges, _, units = _layers()
    normals, doubtful, their_layers = np.empty(count), [], []
    for start in range(0, count, BLOCK):
        words = draw(len(x := normals[start : start + BLOCK]))
        layer = words & (LAYERS - 1)
        x[:] = words
        x *= units.take(layer, mode="wrap")
        # Within the edge of the layer above, a point is under the density at any height.
        (outside,) = (np.abs(x) >= edges[1:].take(layer, mode="wrap")).nonzero()
        doubtful.append(outside + start)
        their_layers.append(layer[outside])
    places = np.concatenate(doubtful)
    normals[places] = _settled(normals[places], np.concatenate(their_layers), draw)
    return normals


def _settled(x: Floats, layer: Words, draw: Callable[[int], Words]) -> Floats:
    """Accepts or replaces the points that fell outside the edge of the layer above."""
    edges, heights, _ = _layers()
    uniform, radius, angle = (np.abs(draw(3 * len(x)).astype(np.float64)).reshape(3, -1) + 0.5) * 2.0**-63
    is_under = heights[layer] + uniform * (heights[layer + 1] - heights[layer]) < np.exp(-0.5 * x**2)
    # A rejected point is drawn again, and any exact method will do for that.
    again = np.sqrt(-2 * np.log(radius)) * np.cos(math.pi * angle)
    # What juts out of the lowest layer stands for the tail.
    tail = torch.special.ndtri(torch.from_numpy(uniform * _beyond(edges[1]))).numpy()
    return np.where(layer == 0, np.copysign(tail, x), np.where(is_under, x, again))


@cache
def _layers() -> tuple[Floats, Floats, Floats]:
    """Returns each layer's half width, the height of its floor, and the width of one step of a word, lowest first."""
    low, high = 3.0, 6.0
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if len(_edges(middle)) < LAYERS + 1 else (low, middle)
    edges = np.array([*_edges(high)[:LAYERS], 0.0])
    return edges, np.exp(-0.5 * edges**2), edges[:-1] * 2.0**-63


def _edges(tail_start: float) -> list[float]:
    """Returns the half widths of as many layers as fit under the peak, up to the number wanted."""
    height = math.exp(-0.5 * tail_start**2)
    area = tail_start * height + math.sqrt(2 * math.pi) * _beyond(tail_start)
    edges = [area / height, tail_start]
    while len(edges) <= LAYERS and (height := height + area / edges[-1]) <= 1:
        edges.append(math.sqrt(-2 * math.log(height)))
    return edges


def _beyond(x: float) -> float:
    """Returns the probability that a standard normal exceeds `x`."""
    return math.erfc(x / math.sqrt(2)) / 2
