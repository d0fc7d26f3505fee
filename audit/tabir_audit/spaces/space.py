"""What an attack and its scorer need to know about a kind of record."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tabir_core.models.learner import Learner

# Points closer than this in every coordinate are the same record.
SAME = 1e-3


class Space(ABC):
    """An attack moves *points*, whose coordinates are near 0 to 1. Each stands for a record's inputs."""

    # The shape of one point.
    point_shape: tuple[int, ...]
    # How many values make a record, and the least error worth telling from none.
    size: int
    grain: float
    # The chief one of `figures`.
    score: ClassVar[str]

    # For the attacker.

    def start(self, *counts: int) -> Tensor:
        return self.constrain(0.3 + 0.02 * torch.randn(*counts, *self.point_shape))

    def constrain(self, points: Tensor) -> Tensor:
        return points.clamp(0, 1)

    @abstractmethod
    def prior(self, points: Tensor) -> Tensor:
        """How unlike a record each point is: minus a log probability, for any leading dimensions."""

    @abstractmethod
    def inputs(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def points(self, inputs: Tensor) -> Tensor:
        """Undoes `inputs`."""

    def predict(self, learner: Learner, weights: Mapping[str, Tensor], points: Tensor) -> Tensor:
        return learner.predict(self.inputs(points), weights)

    def settle(self, points: Tensor) -> Tensor:
        """The nearest points that are possible records."""
        return self.constrain(points)

    # For the scorer, which compares inputs.

    @abstractmethod
    def errors(self, guesses: Tensor, truth: Tensor) -> Tensor:
        """Of each guess against each true record."""

    @abstractmethod
    def blend(self, records: Tensor) -> Tensor:
        """The one record that is most typical of these."""

    def blind_guesses(self, record: Tensor) -> Tensor:
        return self.inputs(self.settle(self.constrain(torch.rand(256, *self.point_shape))))

    def luck(self, guess: Tensor, record: Tensor, others: Tensor) -> float:
        """The chance that a guess agrees so well with a record by accident, where that can be told."""
        return 1.0

    @abstractmethod
    def figures(self, guesses: Tensor, matches: Tensor, truth: Tensor) -> dict[str, float]:
        """Means over pairs of a guess and its match, which is one of `truth`."""

    @abstractmethod
    def files(self, guesses: Tensor) -> tuple[Tensor, dict[str, bytes]]:
        """The guesses on the data's own scale, and any other files that show them."""


class Cells(Space):
    """Records that are made of cells, each of which is right or wrong."""

    grain = 1.0
    score = "share_right"

    @abstractmethod
    def wrong(self, guess: Tensor, records: Tensor) -> Tensor:
        """Which cells of each record differ from the guess's."""

    @abstractmethod
    def spell(self, record: Tensor) -> list[str]: ...

    def errors(self, guesses: Tensor, truth: Tensor) -> Tensor:
        return torch.stack([self.wrong(guess, truth).sum(1).double() for guess in guesses])

    def figures(self, guesses: Tensor, matches: Tensor, truth: Tensor) -> dict[str, float]:
        wrong = torch.cat([self.wrong(guess, match[None]) for guess, match in zip(guesses, matches, strict=True)])
        return {"share_right": 1 - float(wrong.double().mean())}


def onto_simplex(points: Tensor) -> Tensor:
    """The nearest vectors, along the last dimension, of numbers from 0 that sum to 1 (Duchi et al., 2008)."""
    totals = points.sort(descending=True).values.cumsum(-1)
    shifts = (totals - 1) / torch.arange(1, points.shape[-1] + 1, device=points.device)
    return (points - shifts.amax(-1, keepdim=True)).clamp(min=0)
