"""A task is what rounds are for: the coordinator broadcasts tensors, sites answer with tensors, and their sum moves it.

Anything of this shape gets secure aggregation, resuming and every transport from the engine.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.privacy.gate import Gate
from tabir_core.tensors import Layout, Tensors


@dataclass(frozen=True)
class Shapes:
    """Every tensor that may travel. Each side works these out from its own copy of the job."""

    broadcast: Layout
    contribution: Layout
    result: Layout
    # False where contributions are sums over records already, which are added as they are.
    weighted: bool = True


class CoordinatorTask(Protocol):
    needs_single_updates: bool
    # Where `evaluate` gets its figures from, in words for the summary.
    metrics_source: str

    def initial_state(self) -> Tensors: ...

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors: ...

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors: ...

    def evaluate(self, state: Tensors) -> dict[str, float]: ...

    def result(self, state: Tensors) -> Tensors:
        """What the sites receive at the end."""

    def export(self, result: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The result as users load it."""


class SiteTask(Protocol):
    rows: int
    keeps_state: bool

    def releases(self, public_rows: int) -> tuple[float, int]:
        """The sample rate of this task's private releases, and how many it makes in a round."""

    def contribute(
        self, broadcast: Mapping[str, Tensor], state: Tensors | None, round_number: int, gate: Gate | None
    ) -> tuple[Tensors, Tensors]:
        """The site's contribution and its next state. Under DP, records may reach either only through `gate`."""

    def export(self, result: Mapping[str, Tensor]) -> Mapping[str, Tensor]: ...
