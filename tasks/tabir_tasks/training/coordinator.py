"""Training, at the coordinator: broadcast the model, and let the strategy apply the sites' mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.data.records import Records, in_order
from tabir_core.devices import return_free_memory
from tabir_core.job.settings import Settings
from tabir_core.models.argument_checks import checking_arguments
from tabir_core.models.learner import Learner
from tabir_core.privacy.intervals import deviation
from tabir_core.summary import SiteScores
from tabir_core.task import CoordinatorTask
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import Aggregate, Strategy
from tabir_tasks.scoring.predictions import Evaluation, evaluate
from tabir_tasks.scoring.scorecard import Scorecard


class GlobalTraining(CoordinatorTask):
    """Its state is three groups of tensors: the model's `weights` and `buffers`, and the `strategy`'s own."""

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
        self.needs_single_updates = strategy.needs_single_updates

    def initial_state(self) -> Tensors:
        model = {name: group.map(lambda t: t.to("cpu", copy=True)) for name, group in self._learner.read().items()}
        return pack(model | {"strategy": pack(self._strategy.initial_state(model["weights"]))})

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors:
        if self._alone:
            self._learner.shed_weights()  # the state has them, and a round needs the room
            return_free_memory()
        sent = self._strategy.broadcast(unpack(unpack(state, "strategy")["strategy"]), total_weight)
        return Tensors(self.result(state) | pack({"strategy": pack(sent)}))

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors:
        old, mean = unpack(state, "buffers", "strategy"), unpack(total.mean, "buffers", "strategy")
        singles = {site: (weight, unpack(unpack(own)["strategy"])) for site, (weight, own) in total.singles.items()}
        aggregate = Aggregate(round_number, unpack(mean["strategy"]), total.weight, total_weight, singles)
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
        """The metrics of the module as it is, on the test set."""
        assert self._test is not None
        learner, facts = self._learner, self._scorecard.facts
        totals, counts = defaultdict[str, float](float), Counter[str]()
        learner.module.eval()
        snapshot = learner.snapshot()
        for batch in map(learner.prepare, in_order(self._test)):
            with snapshot, checking_arguments(learner.device):
                evaluation = evaluate(learner, batch, facts)
            for name, values in _terms(evaluation, facts.target_unit, self._has_fractions).items():
                totals[name] += float(values.double().sum())
                counts[name] += len(values)
        metrics = {name: total / counts[name] for name, total in totals.items() if counts[name]}
        if "rmse" in metrics:
            metrics["rmse"] **= 0.5
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    @cached_property
    def _has_fractions(self) -> bool:
        """Whether some label is no whole number. A yes or no is then a probability, whose error is of interest too."""
        assert self._test is not None
        return any(b.targets.is_floating_point() and b.targets.frac().any() for b in in_order(self._test))

    def site_scores(self, total: Sum, model_round: int) -> SiteScores:
        card, sums = self._scorecard, total.mean * total.weight
        noise = deviation(self._settings.for_scoring, card.sensitivity, len(total.sites))
        return SiteScores(
            model_round=model_round,
            sites=list(total.sites),
            rows=round(max(0.0, float(sums["count"])), 2),
            metrics=card.metrics(sums),
            intervals=card.intervals(sums, noise) if noise else {},
            confusion=sums["confusion"].clamp(min=0).round(decimals=2).tolist() if "confusion" in sums else None,
            count_margin=1.96 * noise,
        )

    def result(self, state: Tensors) -> Tensors:
        return pack({name: group for name, group in unpack(state).items() if name in ("weights", "buffers")})

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        self._learner.save(result, folder)


def _terms(evaluation: Evaluation, unit: float, has_fractions: bool) -> dict[str, Tensor]:
    """For each metric, the values that it is the mean of. `rmse` is the root of its mean."""
    terms, counted = {}, evaluation.counted
    if evaluation.meaning.classifies:
        terms = {"accuracy": (evaluation.guesses == evaluation.classes)[counted]}
    if evaluation.meaning.estimates or (evaluation.meaning.classifies and has_fractions):
        errors = evaluation.errors[counted] * unit
        terms |= {"rmse": errors.square(), "mae": errors.abs()}
    return terms | {"loss": evaluation.losses[counted.any(1)]}


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers follow the sites' mean and bypass the strategy. An integer one moves by whole steps, and stays exact."""
    return buffer + (change if buffer.is_floating_point() else change.round()).to(buffer.dtype)
