"""The fitting stages at the coordinator: gradient descent in whitened coordinates, and the Gram matrices behind it."""

import math

from tabir_core.tensors import Tensors
from tabir_tasks.planned import stages
from tabir_tasks.planned.covariance import Covariance
from tabir_tasks.planned.state import Round, State
from tabir_tasks.planned.whitening import Whitening

# A record's part in a Gram matrix is clipped at this many times the usual one.
CLIP_OF_A_GRAM = 1.3
# Without noise, steps are this share of Newton's.
STEP, FIRST_STEP, MOMENTUM = 0.8, 0.6, 0.5
# The noise on a whitened weight at which steps are half as long. Most of an encoder's directions hold only noise.
HALVING_NOISE, ENCODERS_HALVING_NOISE = 0.007, 0.0025
MOST_CAUTION = 25.0
# The share of a fit's first steps that is left out of the mean of its iterates.
BURN_IN = 0.15
# A number's clip moves until this share of the records is clipped (Andrew et al., 2021), but stays above the least.
CLIPPED, LEAST_RESIDUAL_CLIP = 0.15, 0.02


def gram_clip(state: State) -> float:
    return max(stages.LEAST_CLIP, CLIP_OF_A_GRAM * state["size_in_index"])


def gradient_clip(state: State) -> float:
    return max(stages.LEAST_CLIP, state["residual_clip"] * math.sqrt(state["size"]))


def read_correlations(state: State, sums: Tensors, now: Round) -> None:
    """Corrects the covariance by a noised Gram matrix, and whitens anew."""
    unit = gram_clip(state) / now.rows
    state.whiten(Covariance(**state.covariance).measured(sums["gram"] * unit, now.noise * unit, state["floor"]), now)


def descend(state: State, sums: Tensors, now: Round) -> None:
    """Takes a step with momentum. After the stage's last step, the model is the mean of the later iterates."""
    fit, model = state.fit, state.model
    gradient_share, count_share = stages.gradient_shares(state.layout)
    gradient = sums["gradient"] / gradient_share * gradient_clip(state) / now.rows
    fit["velocity"] = gradient + (MOMENTUM * fit["velocity"] if now.place else 0)
    move = Whitening.of(state.whitening).weights(fit["velocity"])
    model["weights"] = model["weights"] + _step_size(state, now) * move

    averaged = now.place + 1 - int(BURN_IN * now.stage.rounds)
    fit["mean"] = fit["mean"].lerp(model["weights"], 1 / averaged) if averaged > 1 else model["weights"].clone()
    if now.is_last:
        model["weights"] = fit.pop("mean")
    if count_share:
        _follow_the_residuals(
            state, float(sums["clipped"]) / count_share / now.rows, now.noise / count_share / now.rows
        )


def _step_size(state: State, now: Round) -> float:
    """Under much noise, short steps keep the model near its start in the directions that cannot be learnt."""
    noise = state.signal(now).noise(state["size"])
    caution = 1 + noise / HALVING_NOISE
    if state.layout.encoded:
        caution = 1 + min((noise / ENCODERS_HALVING_NOISE) ** 2, MOST_CAUTION)
    return (FIRST_STEP if now.stage.name == stages.FIRST_FIT else STEP) / state["curvature"] / caution


def _follow_the_residuals(state: State, clipped: float, noise: float) -> None:
    """Moves the clip, given the share of the records that were clipped and the noise on that share."""
    trust = 1 / (1 + (noise / 0.1) ** 2)
    change = trust * min(0.3, max(-0.3, clipped - CLIPPED))
    state["residual_clip"] = max(LEAST_RESIDUAL_CLIP, state["least_clip"], state["residual_clip"] * math.exp(change))
