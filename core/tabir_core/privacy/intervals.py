"""How far the noise may have moved what is worked out from noised sums."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch

from tabir_core.job.settings import Settings
from tabir_core.privacy import accounting
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import Tensors

Key = TypeVar("Key")

DRAWS = 200


def deviation(settings: Settings, sensitivity: float, sites: int, steps_a_round: int = 1) -> float:
    """Of the noise in a sum over that many sites, of a release on all their records."""
    if not settings.private:
        return 0.0
    scale = accounting.plan_for(settings, 1.0, steps_a_round).noise_multiplier * sensitivity
    # Laplace noise has a variance of 2, but its 95% interval is that of a normal one with 2.34.
    return scale * math.sqrt(sites / settings.noise_sharers * (2.34 if settings.mechanism == "laplace" else 1))


def intervals(
    estimate: Callable[[Tensors], Mapping[Key, float]], sums: Tensors, deviation: float
) -> dict[Key, tuple[float, float]]:
    """95% intervals, from the estimates' spread when as much noise is added again."""
    found = estimate(sums)
    with seeded_torch(0):
        draws = [estimate(sums + sums.map(torch.randn_like) * deviation) for _ in range(DRAWS if deviation else 1)]
    spread = {
        key: np.quantile([draw.get(key, value) for draw in draws], [0.025, 0.975]) for key, value in found.items()
    }
    return {key: (min(float(low), found[key]), max(float(high), found[key])) for key, (low, high) in spread.items()}
