"""SCAFFOLD (Karimireddy et al., 2020): control variates cancel each site's drift towards its own optimum.

A site's control c_i estimates its gradient, and c is the weighted mean of every site's control. The coordinator keeps
their weighted sum instead, which stays right when a site joins late with its control still at zero.
"""

from dataclasses import dataclass

from pydantic import PositiveFloat

from tabir_core.tensors import Tensors
from tabir_strategies.strategy import Aggregate, LocalResult, LocalRound, Strategy, Vectors


@dataclass
class Scaffold(Strategy):
    """Corrects each local gradient by the difference between the global control variate and the site's own.

    Attributes:
        server_learning_rate: The factor by which the mean update is scaled.
    """

    server_learning_rate: PositiveFloat = 1.0

    needs_mean_gradient = True

    def initial_state(self, weights: Tensors) -> Vectors:
        return {"c_sum": weights.zeros()}

    def broadcast(self, state: Vectors, total_weight: int) -> Vectors:
        return {"c": state["c_sum"] / total_weight}

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        x = weights + self.server_learning_rate * aggregate.mean["delta_y"]
        return x, {"c_sum": state["c_sum"] + aggregate.weight * aggregate.mean["delta_c"]}

    def initial_site_state(self, weights: Tensors) -> Vectors:
        return {"c_i": weights.zeros()}

    def correct(self, gradient: Tensors, weights: Tensors, local: LocalRound) -> Tensors:
        return gradient - local.state["c_i"] + local.received["c"]

    def contribute(self, local: LocalRound, result: LocalResult) -> tuple[Vectors, Vectors]:
        # The paper's option II, c_i - c + (x - y) / (K * eta), is this mean under plain SGD, but not under momentum.
        c_i = result.mean_gradient
        return {"delta_y": result.weights - local.start, "delta_c": c_i - local.state["c_i"]}, {"c_i": c_i}
