"""FedAvg (McMahan et al., 2017): the model moves by the weighted mean of the sites' updates."""

from dataclasses import dataclass

from pydantic import PositiveFloat

from tabir_core.tensors import Tensors
from tabir_strategies.strategy import Aggregate, Strategy, Vectors


@dataclass
class FedAvg(Strategy):
    """Adds the sites' mean update, weighted by their row counts, to the global model.

    Attributes:
        server_learning_rate: The factor by which the mean update is scaled.
    """

    server_learning_rate: PositiveFloat = 1.0

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        return weights + self.server_learning_rate * aggregate.mean["delta"], state
