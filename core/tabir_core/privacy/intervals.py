"""How far the noise may have moved what is worked out from noised sums."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch

from tabir_core.seeds import seeded_torch
from tabir_core.tensors import Tensors

Key = TypeVar("Key")

DRAWS, LEAST_DEFINED = 200, 0.95


def intervals(
    estimate: Callable[[Tensors], Mapping[Key, float]], sums: Tensors, deviation: float
) -> dict[Key, tuple[float, float]]:
    """95% intervals, from the estimates' spread when as much noise is added again.

    An estimate has none if the noise often leaves it undefined, as it does a ratio whose divisor is near zero.
    """
    with seeded_torch(0):
        draws = [estimate(sums + sums.map(torch.randn_like) * deviation) for _ in range(DRAWS if deviation else 1)]
    found = {}
    for key, value in estimate(sums).items():
        spread = [draw[key] for draw in draws if key in draw]
        if len(spread) >= LEAST_DEFINED * len(draws):
            low, high = np.quantile(spread, [0.025, 0.975])
            found[key] = min(float(low), value), max(float(high), value)
    return found
