"""The two samplers, on seeded words, against the normal distribution's own formulas."""

import numpy as np
import pytest
import torch
from scipy import stats

from tabir_core.privacy import normals


def words_from(seed):
    generator = np.random.default_rng(seed)
    return lambda count: generator.integers(-(2**63), 2**63, count)


SAMPLERS = {
    "ziggurat": normals.ziggurat,
    "box_muller": lambda count, draw: normals.box_muller(torch.from_numpy(draw(count))).numpy(),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_stretch_of_the_line_gets_its_share(sampler):
    edges, draw = np.linspace(-5, 5, 201), words_from(0)
    counts = sum(np.histogram(SAMPLERS[sampler](10**6, draw).clip(-5, 5), 200, (-5, 5))[0] for _ in range(20))
    shares = np.diff(stats.norm.cdf([-np.inf, *edges[1:-1], np.inf]))

    assert stats.chisquare(counts, shares * counts.sum()).pvalue > 0.001


@pytest.fixture
def few_layers(monkeypatch):
    monkeypatch.setattr(normals, "LAYERS", 128)
    normals._layers.cache_clear()
    yield
    normals._layers.cache_clear()


def test_with_few_layers_the_rare_branches_are_common_and_still_exact(few_layers):
    sample = normals.ziggurat(8 * 10**6, words_from(1))
    start = normals._layers()[0][1]
    tail = abs(sample[abs(sample) > start])

    assert start == pytest.approx(3.442619855899, abs=1e-9)  # as published for 128 layers
    assert stats.chisquare(np.histogram(stats.norm.cdf(sample), 500, (0, 1))[0]).pvalue > 0.001
    assert stats.binomtest(len(tail), len(sample), 2 * stats.norm.sf(start)).pvalue > 0.001
    assert stats.kstest(tail, stats.truncnorm(start, np.inf).cdf).pvalue > 0.001


def test_the_layers_have_equal_areas_that_cover_the_density():
    edges, heights, _ = normals._layers()
    lowest = edges[1] * heights[1] + np.sqrt(2 * np.pi) * stats.norm.sf(edges[1])

    assert len(edges) == normals.LAYERS + 1
    np.testing.assert_allclose([edges[0] * heights[1], *(edges[1:-1] * np.diff(heights[1:]))], lowest, rtol=1e-8)


def test_the_tails_reach_past_nine_deviations():
    draws = iter([np.array([2**63 - normals.LAYERS]), np.zeros(3, np.int64)])

    assert 9.4 < normals.ziggurat(1, lambda count: next(draws))[0] < np.inf
    assert 9.4 < normals.box_muller(torch.zeros(2, dtype=torch.int64)).max() < np.inf
