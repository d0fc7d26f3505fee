"""The interface that every strategy, built in or a user's own, is written against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from pydantic import Field

from tabir_core.tensors import Tensors

# Named vectors. Anything that a strategy keeps or sends has this form, so the engine can store and sum it.
Vectors = dict[str, Tensors]

Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Aggregate:
    """What the coordinator learns in a round."""

    round: int
    # The sites' contributions, averaged with their row counts as weights.
    mean: Vectors
    # The weight of the sites in that mean, and that of all the run's sites.
    weight: int
    total_weight: int
    # Each site's weight and contribution; empty unless the strategy sets `needs_single_updates`.
    singles: Mapping[str, tuple[int, Vectors]] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalRound:
    """What a site knows as a round begins."""

    round: int
    # The global model's trainable weights.
    start: Tensors
    # From `Strategy.broadcast`.
    received: Vectors
    # From this site's last contribution that counted.
    state: Vectors
    learning_rate: float


@dataclass(frozen=True)
class LocalResult:
    """What a site's local steps led to."""

    weights: Tensors
    steps: int
    # The mean of the steps' gradients before `Strategy.correct`; empty unless the strategy sets `needs_mean_gradient`.
    mean_gradient: Tensors


class Strategy:
    """A federated algorithm. As it stands it averages the sites' updates; override what differs.

    Keep state in what the methods return, never on `self`: only then is it saved, resumed and kept apart for each
    site. Keys under `[strategy]` in the job file are passed to the constructor.

    The site half never sees records, and under DP sees gradients only after clipping and noise. So no strategy can
    weaken the privacy guarantee.
    """

    # Rules such as a median need each site's update by itself, which masking withholds.
    needs_single_updates: ClassVar[bool] = False
    needs_mean_gradient: ClassVar[bool] = False
    # With single updates: whether the model's buffers follow the sites' median, which a poisoned site cannot drag.
    is_robust: bool = False

    @property
    def corrects_gradients(self) -> bool:
        return type(self).correct is not Strategy.correct

    # At the coordinator.

    def initial_state(self, weights: Tensors) -> Vectors:
        return {}

    def broadcast(self, state: Vectors, total_weight: int) -> Vectors:
        """What the sites receive beside the model."""
        return {}

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        """The next global weights and the next state."""
        return weights + aggregate.mean["delta"], state

    # At each site.

    def initial_site_state(self, weights: Tensors) -> Vectors:
        return {}

    def correct(self, gradient: Tensors, weights: Tensors, local: LocalRound) -> Tensors:
        """What the local optimiser steps along, given the gradient at `weights`."""
        return gradient

    def contribute(self, local: LocalRound, result: LocalResult) -> tuple[Vectors, Vectors]:
        """What goes into the mean, with the same names and shapes every round; and the state to keep if it counts."""
        return {"delta": result.weights - local.start}, local.state
