"""FedAdam (Reddi et al., 2021, algorithm 2): Adam at the coordinator, on the mean update, without bias correction."""

from dataclasses import dataclass

from pydantic import PositiveFloat

from tabir_core.tensors import Tensors
from tabir_strategies.strategy import Aggregate, Decay, Strategy, Vectors


@dataclass
class FedAdam(Strategy):
    """Treats the mean update as a pseudo-gradient, and takes an Adam step with it at the coordinator.

    Attributes:
        server_learning_rate: The size of the coordinator's step.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        tau: The degree of adaptivity, which is added to the root of the second moment like Adam's epsilon.
    """

    server_learning_rate: PositiveFloat = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    tau: PositiveFloat = 1e-3

    def initial_state(self, weights: Tensors) -> Vectors:
        return {"m": weights.zeros(), "v": weights.zeros() + self.tau**2}

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        delta = aggregate.mean["delta"]
        m = self.beta1 * state["m"] + (1 - self.beta1) * delta
        v = self.second_moment(state["v"], delta)
        return weights + self.server_learning_rate * m / (v**0.5 + self.tau), {"m": m, "v": v}

    def second_moment(self, v: Tensors, delta: Tensors) -> Tensors:
        """Returns the next estimate of the second moment.

        Args:
            v: The current estimate.
            delta: This round's mean update.
        """
        return self.beta2 * v + (1 - self.beta2) * delta**2
