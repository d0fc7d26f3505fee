"""Chooses the pairs of columns whose products the model gets, from how the residuals go with those products."""

import math
from itertools import combinations

import torch
from torch import Tensor

from tabir_core.tensors import Tensors
from tabir_tasks.planned import stages
from tabir_tasks.planned.covariance import Covariance
from tabir_tasks.planned.layout import FACTORS, FeatureLayout
from tabir_tasks.planned.state import Round, State

# How many functions of each column are tried, and how many a column gets once it is in a pair.
TRIED, KEPT = 4, 6
# This many columns are tried, times the fourth root of the rows over the noise.
CANDIDATES = 1.2
# A pair is kept if its sums stand this many deviations above what chance gives.
SIGNIFICANT, MOST_PAIRS = 4.0, 12
# The products' prior variance, over the variance that the trial found in them.
PRIOR = 20.0
# After the first fit, a column's prior variance follows a power of its importance among the columns, and a power of
# their mean importance over the usual one.
RELEVANCE, STRENGTH, USUAL_IMPORTANCE = 0.8, 0.6, 0.15

Pair = tuple[int, int]


def importances(layout: FeatureLayout, weights: Tensor, centre: Tensor) -> Tensor:
    """Returns the variance of each column's effect."""
    found = torch.zeros(len(layout.inputs), dtype=torch.float64)
    for at, block in layout.blocks.items():
        found[at] = (centre[block] @ (weights[block] - centre[block] @ weights[block]).square()).sum()
    return found


def prepare(state: State, now: Round) -> None:
    """Chooses the columns to try in pairs: the most important, and as many as the noise allows."""
    layout, weights, covariance = state.layout, state.model["weights"], Covariance(**state.covariance)
    count = int(min(FACTORS // TRIED, max(3, CANDIDATES * (now.rows / max(1.0, now.whole_budget_noise)) ** 0.25)))
    columns = importances(layout, weights, covariance.centre).argsort(descending=True)[:count]
    state.fit["candidates"] = columns
    state.model["factors"] = _factors(layout, covariance, columns.tolist(), TRIED)[0]
    # With several outputs, pairs are tried along the direction in which the model varies most.
    scaled = (weights * covariance.variance.sqrt()[:, None])[1:]
    state.fit["direction"] = torch.linalg.eigh(scaled.T @ scaled)[1][:, -1]


def clip(state: State) -> float:
    return max(stages.LEAST_CLIP, state["residual_clip"] / 2 * TRIED * len(state.fit["candidates"]))


def read_interactions(state: State, sums: Tensors, now: Round) -> None:
    """Adds the products that stand out, and trusts each column as far as the first fit found it to matter."""
    layout, covariance = state.layout, Covariance(**state.covariance)
    # The mean of the residual times each product, and the variance that noise and sampling give it.
    unit = clip(state) / now.rows
    means = (sums["products"] + sums["products"].T) / 2 * unit
    chance = (now.noise * unit) ** 2 / 2 + (0.8 * state["residual_clip"]) ** 2 / now.rows
    is_used = state.model["factors"].any(0)
    strengths = _strengths(state.fit["candidates"].tolist(), means, is_used, chance)

    paired, pairs = _strongest(strengths)
    factors, variances = _factors(layout, covariance, paired, KEPT)
    priors = torch.zeros(FACTORS, FACTORS, dtype=torch.float64)
    for pair in pairs:
        rows, others = (slice(KEPT * paired.index(at), KEPT * (paired.index(at) + 1)) for at in pair)
        priors[rows, others] = PRIOR * strengths[pair] * variances[rows].outer(variances[others]).sqrt()
    largest, places = priors.flatten().topk(layout.products)
    state.model |= {"factors": factors, "products": torch.stack([places // FACTORS, places % FACTORS]).double()}
    state.whiten(covariance.reweighted(_relevances(state, covariance)).with_products(largest), now)


def _strengths(columns: list[int], means: Tensor, is_used: Tensor, chance: float) -> dict[Pair, float]:
    """Returns, for each pair that stands out, the sum of its squared means beyond what chance gives."""
    strengths = {}
    for first, second in combinations(range(len(columns)), 2):
        rows, others = (slice(TRIED * own, TRIED * (own + 1)) for own in (first, second))
        tried = means[rows, others][is_used[rows, None] & is_used[others]]
        excess = float(tried.square().sum()) - len(tried) * chance
        if excess > SIGNIFICANT * chance * math.sqrt(2 * len(tried)):
            strengths[columns[first], columns[second]] = excess
    return strengths


def _strongest(strengths: dict[Pair, float]) -> tuple[list[int], list[Pair]]:
    """Returns as many columns as there are factors for, and the strongest pairs among them."""
    paired: list[int] = []
    pairs = []
    for pair in sorted(strengths, key=strengths.__getitem__, reverse=True)[:MOST_PAIRS]:
        with_pair = list(dict.fromkeys([*paired, *pair]))
        if len(with_pair) <= FACTORS // KEPT:
            paired = with_pair
            pairs.append(pair)
    return paired, pairs


def _factors(layout: FeatureLayout, covariance: Covariance, columns: list[int], each: int) -> tuple[Tensor, Tensor]:
    """Returns `each` factors for each of the columns in turn, and their prior variances. A column's largest is 1."""
    factors = torch.zeros(layout.additive, FACTORS, dtype=torch.float64)
    variances = torch.zeros(FACTORS, dtype=torch.float64)
    for number, at in enumerate(columns):
        functions, values = covariance.components(layout.blocks[at])
        place = slice(number * each, number * each + min(each, len(values)))
        factors[:, place] = functions[: layout.additive, :each]
        variances[place] = values[:each] / values[:1]
    return factors, variances


def _relevances(state: State, covariance: Covariance) -> Tensor:
    """Returns the factor by which each feature's prior variance changes after the first fit."""
    found = importances(state.layout, state.model["weights"], covariance.centre)
    overall = (float(found.mean()) / USUAL_IMPORTANCE + 0.02) ** STRENGTH
    factors = torch.ones(state.layout.width, dtype=torch.float64)
    for at, block in state.layout.blocks.items():
        factors[block] = overall * ((found[at] / found.mean().clamp(min=1e-12) + 0.2) / 1.2) ** RELEVANCE
    return factors
