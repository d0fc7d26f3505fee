"""Training, at the coordinator: broadcast the model, and let the strategy apply the sites' mean."""

import torch
from torch import Tensor

from tabir_core.aggregation.codec import Total
from tabir_core.data.records import Records
from tabir_core.devices import return_free_memory
from tabir_core.job.settings import Settings
from tabir_core.models.learner import Learner
from tabir_core.task import EarlyStopping
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import Aggregate, Strategy
from tabir_tasks.scoring.coordinator import ModelTask
from tabir_tasks.scoring.scorecard import Scorecard


class GlobalTraining(ModelTask):
    """The coordinator's side of training.

    Its state is three groups of tensors: the model's `weights` and `buffers`, and the `strategy`'s own.
    """

    def __init__(
        self,
        learner: Learner,
        strategy: Strategy,
        settings: Settings,
        test: Records | None,
        scorecard: Scorecard,
        *,
        alone: bool = False,
    ) -> None:
        super().__init__(learner, test, scorecard)
        self._strategy, self._settings, self._alone = strategy, settings, alone
        self.needs_single_updates, self.eval_every = strategy.needs_single_updates, settings.training.eval_every
        if patience := settings.training.early_stopping:
            metric = settings.training.early_stopping_metric
            self.early_stopping = EarlyStopping(metric, patience, higher_is_better=metric == "accuracy")

    def initial_state(self) -> Tensors:
        model = {name: group.map(lambda t: t.to("cpu", copy=True)) for name, group in self._learner.read().items()}
        return pack(model | {"strategy": pack(self._strategy.initial_state(model["weights"]))})

    def broadcast(self, state: Tensors, round_number: int, total_rows: int) -> Tensors:
        if self._alone:
            self._learner.shed_weights()  # the state has them, and a round needs the room
            return_free_memory()
        sent = self._strategy.broadcast(unpack(unpack(state, "strategy")["strategy"]), total_rows)
        return Tensors(self.result(state) | pack({"strategy": pack(sent)}))

    def step(self, state: Tensors, total: Total, round_number: int, total_rows: int) -> Tensors:
        old, mean = unpack(state, "buffers", "strategy"), unpack(total.values, "buffers", "strategy")
        singles = {site: (weight, unpack(unpack(own)["strategy"])) for site, (weight, own) in total.singles.items()}
        aggregate = Aggregate(round_number, unpack(mean["strategy"]), total.rows, total_rows, singles)
        if self._strategy.is_robust and total.singles:
            each = [unpack(own, "buffers")["buffers"] for _, own in total.singles.values()]
            mean["buffers"] = Tensors(
                {n: torch.stack([own[n] for own in each]).median(0).values for n in old["buffers"]}
            )
        buffers = Tensors({name: _moved(before, mean["buffers"][name]) for name, before in old["buffers"].items()})
        return pack(self._applied(old, aggregate) | {"buffers": buffers})

    def _applied(self, old: dict[str, Tensors], aggregate: Aggregate) -> dict[str, Tensors]:
        weights, state = self._strategy.apply(old["weights"], unpack(old["strategy"]), aggregate)
        as_before = Tensors({name: weights[name].to(before.dtype) for name, before in old["weights"].items()})
        return {"weights": as_before, "strategy": pack(state)}


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers follow the sites' mean and bypass the strategy. An integer one moves by whole steps, and stays exact."""
    return buffer + (change if buffer.is_floating_point() else change.round()).to(buffer.dtype)
