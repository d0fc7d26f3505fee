"""What the coordinator keeps between rounds of planned training, and what it knows of the round in hand."""

from dataclasses import dataclass
from typing import Self

import torch

from tabir_core.privacy.plan import Stage
from tabir_core.tensors import Tensors, pack, unpack
from tabir_tasks.planned.covariance import Covariance, Signal
from tabir_tasks.planned.layout import FeatureLayout


@dataclass(frozen=True)
class Round:
    """A round of a stage.

    Attributes:
        place: Its place in the stage, from 0.
        rows: The public row count of the sites in its sum.
        noise: The deviation of the noise on each value of its sum.
        whole_budget_noise: What that would be, if this round had the whole budget.
    """

    stage: Stage
    place: int
    rows: float
    noise: float
    whole_budget_noise: float

    @property
    def is_last(self) -> bool:
        return self.place == self.stage.rounds - 1


@dataclass
class State:
    """The coordinator's state, by group. A stage replaces tensors in it, and changes none in place.

    Attributes:
        model: The parameters of `PlannedModel`.
        covariance: The fields of a `Covariance`.
        whitening: A `Whitening`, as it is broadcast.
        fit: All else, such as the grids, the clip and the momentum.
    """

    layout: FeatureLayout
    model: Tensors
    covariance: Tensors
    whitening: Tensors
    fit: Tensors

    @classmethod
    def unpacked(cls, layout: FeatureLayout, packed: Tensors) -> Self:
        groups = unpack(packed, "covariance", "whitening", "fit")
        return cls(layout, groups["weights"], groups["covariance"], groups["whitening"], groups["fit"])

    def packed(self) -> Tensors:
        groups = {"weights": self.model, "covariance": self.covariance, "whitening": self.whitening, "fit": self.fit}
        return pack(groups).map(torch.Tensor.contiguous)

    def __getitem__(self, name: str) -> float:
        """Returns a single number of `fit`."""
        return float(self.fit[name])

    def __setitem__(self, name: str, value: float) -> None:
        self.fit[name] = torch.tensor(value, dtype=torch.float64)

    def signal(self, now: Round) -> Signal:
        return Signal(now.rows, now.rows / now.whole_budget_noise, self["curvature"], self["residual_clip"])

    def whiten(self, covariance: Covariance, now: Round) -> None:
        """Keeps a covariance, and the whitening that follows from it."""
        whitened = covariance.whitened(self.layout, self.signal(now))
        self.covariance, self.whitening = Tensors(vars(covariance)), whitened.tensors
        self["size"] = whitened.size
        self["size_in_index"] = whitened.size_in_index
        self["floor"] = whitened.floor
