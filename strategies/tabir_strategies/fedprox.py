"""FedProx (Li et al., 2020): each site minimises its loss plus mu/2 * |w - w_t|^2, to stay near the global model."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from tabir_core.tensors import Tensors
from tabir_strategies.fedavg import FedAvg
from tabir_strategies.strategy import LocalRound


@dataclass
class FedProx(FedAvg):
    """Adds the gradient of a proximal term to each local step, and aggregates as FedAvg does.

    Attributes:
        server_learning_rate: The factor by which the mean update is scaled.
        mu: The weight of the proximal term. At 0 this is FedAvg.
    """

    mu: NonNegativeFloat = 0.01

    def correct(self, gradient: Tensors, weights: Tensors, local: LocalRound) -> Tensors:
        return gradient + self.mu * (weights - local.start)
