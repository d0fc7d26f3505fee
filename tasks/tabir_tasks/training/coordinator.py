"""Training, at the coordinator: broadcast the model, and let the strategy apply the sites' mean."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.codec import Total
from tabir_core.data.records import Records, in_order
from tabir_core.devices import return_free_memory
from tabir_core.job.settings import Settings
from tabir_core.models.argument_checks import checking_arguments
from tabir_core.models.learner import Learner
from tabir_core.summary import SiteScores
from tabir_core.task import CoordinatorTask, EarlyStopping
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import Aggregate, Strategy
from tabir_tasks.scoring.predictions import evaluate
from tabir_tasks.scoring.scorecard import Scorecard


class GlobalTraining(CoordinatorTask):
    """The coordinator's side of training.

    Its state is three groups of tensors: the model's `weights` and `buffers`, and the `strategy`'s own.
    """

    metrics_source = "the coordinator's test set"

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
        self._learner, self._strategy, self._settings = learner, strategy, settings
        self._test, self._scorecard, self._alone = test, scorecard, alone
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

    def evaluate(self, state: Tensors) -> dict[str, float]:
        if self._test is None:
            return {}
        self._learner.write(unpack(state))
        return self.score()

    def score(self) -> dict[str, float]:
        """Returns the metrics of the module as it is, on the test set."""
        assert self._test is not None
        learner, facts = self._learner, self._scorecard.facts
        learner.module.eval()
        snapshot = learner.snapshot()
        card, total = None, Tensors()
        for batch in map(learner.prepare, in_order(self._test)):
            with snapshot, checking_arguments(learner.device):
                evaluation = evaluate(learner, batch, facts)
            card = card or Scorecard.for_outputs(evaluation, facts, soft_labels=self._has_fractions)
            total = card.sums(evaluation, torch.ones(len(batch), dtype=torch.float64)) + (total or 0)
        return card.metrics(total) if card else {}

    @cached_property
    def _has_fractions(self) -> bool:
        """Whether some label is no whole number. A yes or no is then a probability, whose error is of interest too."""
        assert self._test is not None
        return any(b.targets.is_floating_point() and b.targets.frac().any() for b in in_order(self._test))

    def site_scores(self, total: Total, model_round: int, deviation: float) -> SiteScores:
        card, sums = self._scorecard, total.values
        return SiteScores(
            model_round=model_round,
            sites=list(total.sites),
            rows=round(max(0.0, float(sums["count"])), 2),
            metrics=card.metrics(sums),
            intervals=card.intervals(sums, deviation) if deviation else {},
            confusion=sums["confusion"].clamp(min=0).round(decimals=2).tolist() if "confusion" in sums else None,
            count_margin=1.96 * deviation,
        )

    def result(self, state: Tensors) -> Tensors:
        return pack({name: group for name, group in unpack(state).items() if name in ("weights", "buffers")})

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        self._learner.save(result, folder)


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers follow the sites' mean and bypass the strategy. An integer one moves by whole steps, and stays exact."""
    return buffer + (change if buffer.is_floating_point() else change.round()).to(buffer.dtype)
