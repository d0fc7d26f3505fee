"""The first stage at the coordinator: from noised counts to knots, a constant model and a first covariance."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tabir_core.tensors import Tensors
from tabir_tasks.planned import distributions, label_scale, stages
from tabir_tasks.planned.covariance import Covariance
from tabir_tasks.planned.layout import FeatureLayout, Variable, hats
from tabir_tasks.planned.state import Round, State

# A number gets this many knots, times the cube root of the rows over the noise.
KNOTS = 1.3
# The residual at which a typical record's gradient is clipped. A number's is in deviations, and then adapts.
CLIP_OF_A_PROBABILITY, CLIP_AFTER_AN_ENCODER, CLIP_OF_A_NUMBER = 0.5, 0.3, 1.0
# For a rare class, the loss curves far more where the model has learnt than it does at the base rate.
LEAST_CURVATURE = 0.03


class _OnGrid(NamedTuple):
    """A number's distribution: the shares of the rows at its grid's points, and last the share of gaps.

    `noise` is the deviation of that on each share.
    """

    grid: Tensor
    shares: Tensor
    noise: float


def first_grids(layout: FeatureLayout) -> Tensor:
    return _stacked([distributions.first_grid(variable) for variable in _numbers(layout)], stages.GRID_POINTS)


def read_distributions(state: State, sums: Tensors, now: Round) -> None:
    """Refines the grids or, in the stage's last round, starts the model."""
    layout, norm = state.layout, stages.distributions_norm(state.layout)
    noise = now.noise * norm
    grids = [grid.unique() for grid in (state.fit["grids"] if now.place else first_grids(layout))]
    for name in ("categories", "encoded"):  # which are the same in every round, so their mean has less noise
        state.fit[name] = state.fit.get(name, 0) + sums[name] * norm / now.stage.rounds
    # So has the mean of the rounds in which a grid stayed as it was.
    summed = state.fit.get("summed_counts", 0) + sums["numbers"].view(len(grids), stages.GRID_POINTS + 1) * norm
    repeats = state.fit.get("repeats", summed.new_zeros(len(grids))) + 1
    counts, noises = summed / repeats[:, None], (noise / repeats.sqrt()).tolist()
    if now.is_last:
        numbers = [
            _OnGrid(grid, _shares(torch.cat([own[: len(grid)], own[-1:]]), now), own_noise / now.rows)
            for grid, own, own_noise in zip(grids, counts, noises, strict=True)
        ]
        _start(state, numbers, noise, now)
        return
    following, stays = [], torch.zeros(len(grids), dtype=torch.float64)
    for at, variable in enumerate(_numbers(layout)):
        grid, own = grids[at].numpy(), counts[at, : len(grids[at])].numpy()
        # A finer grid would gather about the zeros, and lose the few values that give such a label its scale.
        if at >= len(layout.numbers) and label_scale.is_mostly_zero(variable, grid, own / now.rows):
            following.append(grid)
            stays[at] = 1
        else:
            following.append(distributions.refined_grid(variable, grid, own, noises[at], now.rows))
    state.fit["grids"] = _stacked(following, stages.GRID_POINTS)
    state.fit |= {"summed_counts": summed * stays[:, None], "repeats": repeats * stays}


def _start(state: State, numbers: list[_OnGrid], noise: float, now: Round) -> None:
    """Places the knots, and starts the model and the covariance. `numbers` has the inputs' and then the labels'."""
    layout = state.layout
    centre = torch.zeros(layout.width, dtype=torch.float64)
    centre[layout.encoded_block] = state.fit["encoded"] / stages.ENCODER_WEIGHT / now.rows

    signal = now.rows / max(1.0, now.whole_budget_noise)
    wanted = int(np.clip(KNOTS * signal ** (1 / 3), 2, layout.knots))
    # The outer knots leave out about as many rows as the noise could have put there.
    beyond = min(0.05, (noise / 2 + 5) / now.rows)
    knots, second_moments = [], {}
    for at, (grid, shares, _) in zip(layout.numbers, numbers, strict=False):
        knots.append(distributions.knots_of(grid.numpy(), shares[:-1].numpy(), wanted, beyond))
        points = torch.cat([grid, grid.new_tensor([math.nan])])
        positions, amounts = hats(points[:, None], _stacked(knots[-1:], layout.knots))
        features = points.new_zeros(len(points), layout.knots + 1).scatter_(1, positions[:, 0], amounts[:, 0])
        centre[layout.blocks[at]] = shares @ features
        second_moments[at] = features.T * shares @ features

    widths = [variable.categories + 1 for variable in (*layout.inputs, *layout.labels) if variable.categories]
    by_category = state.fit["categories"].split(widths) if widths else ()
    for at, counts in zip(layout.categories, by_category, strict=False):
        centre[layout.blocks[at]] = _shares(counts, now)

    state.model |= {"knots": _stacked(knots, layout.knots), "shares": centre[: layout.additive].clone()}
    state.model["share_noise"] = centre.new_tensor([noise, noise / now.stage.rounds**0.5]) / now.rows
    if layout.kind == "number":
        _start_numbers(state, numbers[len(layout.numbers) :])
    else:
        _start_classes(
            state, [counts[:-1] for counts in by_category[len(layout.categories) :]], noise / now.stage.rounds**0.5
        )
    state.whiten(Covariance.independent(layout, state.model["knots"], centre, second_moments), now)


def _start_numbers(state: State, labels: list[_OnGrid]) -> None:
    """Sets the labels' mean and deviation, and the first clip."""
    scales = [
        label_scale.scale_of(variable, grid.numpy(), (shares[:-1] / shares[:-1].sum()).numpy(), noise)
        for variable, (grid, shares, noise) in zip(state.layout.labels, labels, strict=True)
    ]
    means, deviations, least_clips = (torch.tensor(own, dtype=torch.float64) for own in zip(*scales, strict=True))
    state.model |= {"label_centre": means, "label_spread": deviations}
    state.fit["base_logits"] = torch.zeros(len(labels), dtype=torch.float64)
    state["curvature"] = 1.0
    state["least_clip"] = float(least_clips.max())
    state["residual_clip"] = max(state["least_clip"], CLIP_OF_A_NUMBER * math.sqrt(len(labels)))


def _start_classes(state: State, counts: list[Tensor], noise: float) -> None:
    """Starts the model at the classes' shares."""
    layout = state.layout
    shares = torch.stack(counts)
    if layout.kind == "class":  # differences that the noise could have made are shrunk (James and Stein, 1961)
        shares = shares.lerp(shares.mean(), min(1.0, noise**2 / max(float(shares.var()), 1e-12)))
    shares = shares.clamp(min=noise / 2 + 0.5)
    shares /= shares.sum(1, keepdim=True)
    logits = shares[0].log() if layout.kind == "class" else shares[:, 1].logit()
    state.model["weights"] = torch.cat([logits[None], torch.zeros_like(state.model["weights"][1:])])
    state.fit["base_logits"] = logits
    state["curvature"] = max(LEAST_CURVATURE, float((shares * (1 - shares)).max()))
    # A wrong class moves two residuals, and each wrong label one.
    moved = 2 if layout.kind == "class" else len(counts)
    state["residual_clip"] = (CLIP_AFTER_AN_ENCODER if layout.encoded else CLIP_OF_A_PROBABILITY) * math.sqrt(moved)


def _numbers(layout: FeatureLayout) -> list[Variable]:
    return [variable for variable in (*layout.inputs, *layout.labels) if not variable.categories]


def _stacked(rows: list[distributions.Floats], length: int) -> Tensor:
    """Returns the rows as a matrix, each with its last value repeated to this length."""
    padded = [np.pad(row, (0, length - len(row)), "edge") for row in rows]
    return torch.from_numpy(np.array(padded)).reshape(len(rows), length)


def _shares(counts: Tensor, now: Round) -> Tensor:
    return torch.from_numpy(distributions.denoised(counts.numpy(), now.rows))
