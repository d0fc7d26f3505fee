"""Training, at the coordinator: broadcast the model, and let the strategy apply the sites' mean."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.data.records import Records, in_order
from tabir_core.models.learner import Learner
from tabir_core.models.losses import errors
from tabir_core.task import CoordinatorTask
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import Aggregate, Strategy


class GlobalTraining(CoordinatorTask):
    """Its state is three groups of tensors: the model's `weights` and `buffers`, and the `strategy`'s own."""

    metrics_source = "the coordinator's test set"

    def __init__(self, learner: Learner, strategy: Strategy, test: Records | None, target_unit: float = 1.0) -> None:
        self._learner = learner
        self._strategy = strategy
        self._test = test
        self._target_unit = target_unit
        self.needs_single_updates = strategy.needs_single_updates

    def initial_state(self) -> Tensors:
        model = {name: group.map(lambda t: t.to("cpu", copy=True)) for name, group in self._learner.read().items()}
        return pack(model | {"strategy": pack(self._strategy.initial_state(model["weights"]))})

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors:
        groups = unpack(state, "strategy")
        return pack(groups | {"strategy": pack(self._strategy.broadcast(unpack(groups["strategy"]), total_weight))})

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors:
        old, mean = unpack(state, "buffers", "strategy"), unpack(total.mean, "buffers", "strategy")
        singles = {site: (weight, unpack(unpack(own)["strategy"])) for site, (weight, own) in total.singles.items()}
        aggregate = Aggregate(round_number, unpack(mean["strategy"]), total.weight, total_weight, singles)
        weights, strategy_state = self._strategy.apply(old["weights"], unpack(old["strategy"]), aggregate)
        return pack(
            {
                "weights": {name: weights[name].to(before.dtype) for name, before in old["weights"].items()},
                "buffers": {name: _moved(before, mean["buffers"][name]) for name, before in old["buffers"].items()},
                "strategy": pack(strategy_state),
            }
        )

    @torch.no_grad()
    def evaluate(self, state: Tensors) -> dict[str, float]:
        if self._test is None:
            return {}
        learner, totals = self._learner, dict[str, float]()
        learner.write(unpack(state))
        learner.module.eval()
        for batch in map(learner.prepare, in_order(self._test)):
            for name, mean in self._score(learner.predict(batch.inputs), batch.targets).items():
                totals[name] = totals.get(name, 0.0) + float(mean) * len(batch)
        metrics = {name: total / len(self._test) for name, total in totals.items()}
        if "rmse" in metrics:
            metrics["rmse"] **= 0.5
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _score(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Means over a batch. The root of `rmse` is taken once all batches are in."""
        scores: dict[str, Tensor] = {}
        if not isinstance(outputs, Tensor):
            pass  # only the job's own loss knows what they mean
        elif targets.is_floating_point() and outputs.numel() == targets.numel():
            error = errors(outputs, targets).double() * self._target_unit
            scores = {"rmse": error.square().mean(), "mae": error.abs().mean()}
        elif not targets.is_floating_point() and outputs.numel() == targets.numel():
            scores = {"accuracy": ((outputs.reshape(targets.shape) > 0) == targets).double().mean()}  # a single logit
        elif not targets.is_floating_point() and outputs.dim() > 1 and outputs[:, 0].shape == targets.shape:
            scores = {"accuracy": (outputs.argmax(1) == targets).double().mean()}
        return scores | {"loss": self._learner.loss(outputs, targets).mean()}

    def result(self, state: Tensors) -> Tensors:
        return pack({name: group for name, group in unpack(state).items() if name != "strategy"})

    def export(self, result: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._learner.export(result)


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers follow the sites' mean and bypass the strategy. An integer one moves by whole steps, and stays exact."""
    return buffer + (change if buffer.is_floating_point() else change.round()).to(buffer.dtype)
