import numpy as np
import pytest

from tabir_tasks.planned.distributions import denoised
from tabir_tasks.planned.label_scale import scale_of
from tabir_tasks.planned.layout import Variable


def test_noise_at_bounds_that_are_far_too_wide_never_sets_the_scale():
    rng, rows, noise = np.random.default_rng(0), 6000, 50
    grid = np.concatenate([[-1e9, -1e6, -1e3], np.linspace(40, 160, 25), [1e3, 1e6, 1e9]])
    counts = np.exp(-(((grid - 100) / 20) ** 2) / 2)
    counts *= rows / counts.sum()
    for _ in range(2000):
        shares = denoised(counts + rng.normal(0, noise, len(grid)), rows)
        scale = scale_of(Variable("cost", (-1e9, 1e9)), grid, shares, noise / rows)

        assert scale.mean == pytest.approx(100, abs=15) and 12 < scale.deviation < 100
