"""FedAvgM (Hsu et al., 2019): FedAvg with momentum at the coordinator."""

from dataclasses import dataclass

from pydantic import PositiveFloat

from tabir_core.tensors import Tensors
from tabir_strategies.strategy import Aggregate, Decay, Strategy, Vectors


@dataclass
class FedAvgM(Strategy):
    """Accumulates the mean updates in a momentum buffer, and moves the global model along that.

    Attributes:
        server_learning_rate: The size of the coordinator's step.
        server_momentum: The share of the buffer that carries over to the next round.
    """

    server_learning_rate: PositiveFloat = 1.0
    server_momentum: Decay = 0.9

    def initial_state(self, weights: Tensors) -> Vectors:
        return {"v": weights.zeros()}

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        v = self.server_momentum * state["v"] + aggregate.mean["delta"]
        return weights + self.server_learning_rate * v, {"v": v}
