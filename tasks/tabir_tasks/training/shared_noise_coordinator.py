"""Training with shared noise, at the coordinator: the sites' sum is one noisy gradient, and the step is taken here."""

from torch import Tensor

from tabir_core.aggregation.codec import Total
from tabir_core.models import optimizer
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import Aggregate, LocalResult, LocalRound
from tabir_tasks.training.coordinator import GlobalTraining
from tabir_tasks.training.stage import for_noise


class SharedTraining(GlobalTraining):
    """The coordinator's side of training with shared noise. To the strategy, the federation is one site of one step.

    Its state has a further group, the `optimizer`'s.
    """

    def initial_state(self) -> Tensors:
        state = super().initial_state()
        moments = optimizer.initial_state(unpack(state)["weights"], self._settings.training)
        return Tensors(state | pack({"optimizer": pack(moments)}))

    def broadcast(self, state: Tensors, round_number: int, total_rows: int) -> Tensors:
        return self.result(state)

    def step(self, state: Tensors, total: Total, round_number: int, total_rows: int) -> Tensors:
        training = for_noise(self._settings, total.rows).in_round(round_number)
        strategy = self._strategy
        old = unpack(state, "strategy", "optimizer")
        expected_sample_size = total.rows * self._settings.privacy.sample_rate
        gradient = total.values / expected_sample_size
        moved, moments = old["weights"].map(Tensor.clone), unpack(old["optimizer"].map(Tensor.clone))
        optimizer.descend(moved, gradient, moments, training)

        held = unpack(old["strategy"])
        sent = strategy.broadcast(held, total_rows)
        local = LocalRound(round_number, old["weights"], sent, {}, training.learning_rate)
        mean, _ = strategy.contribute(
            local, LocalResult(moved, 1, gradient if strategy.needs_mean_gradient else Tensors())
        )
        applied = self._applied(old, Aggregate(round_number, mean, total.rows, total_rows))
        return pack(applied | {"optimizer": pack(moments)})
