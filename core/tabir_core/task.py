"""A task is what rounds are for: the coordinator broadcasts tensors, sites answer with tensors, and their sum moves it.

Anything of this shape gets secure aggregation, resuming and every transport from the engine.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.job.settings import MOST_PRIVATE_ROWS, Settings
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.summary import SiteScores
from tabir_core.tensors import Layout, Spec, Tensors


@dataclass(frozen=True)
class Shapes:
    """Every tensor that may travel. Each side works these out from its own copy of the job."""

    broadcast: Layout
    contribution: Layout
    result: Layout
    # False where contributions are sums over records already. The mean is then their total over the sites' rows.
    weighted: bool = True
    # Of the result, on a site's held-out records.
    scores: Layout = field(default_factory=dict)


def summed(shape: tuple[int, ...], settings: Settings) -> Spec:
    """For a sum to which a record adds about one at most. It is divided by the rows unless noise is shared."""
    return Spec(shape, torch.float64, 8.0 * MOST_PRIVATE_ROWS) if settings.shares_noise else Spec(shape, torch.float64)


class CoordinatorTask(Protocol):
    needs_single_updates: bool = False
    # Where `evaluate` gets its figures from, in words for the summary.
    metrics_source: str = ""

    def initial_state(self) -> Tensors: ...

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors: ...

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors: ...

    def evaluate(self, state: Tensors) -> dict[str, float]:
        return {}

    def site_scores(self, total: Sum, model_round: int) -> SiteScores:
        """From the sum of `Shapes.scores`. A task that has none is never asked."""
        return SiteScores(model_round=model_round, sites=list(total.sites))

    def result(self, state: Tensors) -> Tensors:
        """What the sites receive at the end."""

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        """Writes the result as users load it."""


class Releasing(Protocol):
    # Under DP, of the unit that is protected: records, or people.
    rows: int

    def releases(self, public_rows: int) -> tuple[float, int]:
        """The sample rate of this task's private releases, and how many it makes in a round."""


class SiteTask(Releasing, Protocol):
    keeps_state: bool

    def contribute(
        self,
        broadcast: Mapping[str, Tensor],
        state: Tensors | None,
        round_number: int,
        mechanism: NoiseMechanism | None,
    ) -> tuple[Tensors, Tensors]:
        """The site's contribution and its next state. Under DP, records reach either only through `mechanism`."""

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None: ...
