"""Builds the two halves of the training task from a job, for the coordinator and the sites to run."""

from collections.abc import Iterable
from itertools import islice

import torch

from tabir.plugins import load_aggregation, load_strategy
from tabir.rehearsal import rehearse
from tabir_client.training.clipping import Clipper, forgetting
from tabir_client.training.preflight import preflight
from tabir_client.training.task import LocalTraining
from tabir_core.agreement import Agreement
from tabir_core.data.facts import Facts
from tabir_core.data.records import Batch, Records, in_order
from tabir_core.errors import InputError
from tabir_core.job.code import blaming
from tabir_core.job.job import Job
from tabir_core.job.terms import terms_of
from tabir_core.models.learner import Learner
from tabir_server.training import GlobalTraining


class Training:
    """Halves built from one of these share a module, and each loads its own weights before it uses that."""

    def __init__(self, job: Job, device: str = "cpu") -> None:
        self.job = job
        self._strategy, strategy_terms = load_strategy(job)
        aggregation, aggregation_terms = load_aggregation(job)
        if self._strategy.needs_single_updates and not aggregation.reveals_single_updates:
            raise InputError(
                f"{job.path}: strategy {job.settings.strategy.name} needs each site's update by itself, which "
                f'{job.settings.aggregation.method} aggregation hides. Set aggregation.method = "plain" to allow that.'
            )
        self._learner = learner = Learner.of(job)
        terms = terms_of(job, strategy_terms | aggregation_terms | learner.manifest.terms(learner.module))
        with blaming(f"A trial of strategy {job.settings.strategy.name}"):
            shapes = rehearse(self._strategy, learner.read(), job.settings.quorum)
        self.agreement = Agreement(job.settings, terms, shapes, aggregation)
        learner.module.to(_choose_device(device))
        self._clipper: Clipper | None = None

    def coordinator_half(self, test: Records | None) -> GlobalTraining:
        if test is not None:
            _try_on(self._learner, islice(in_order(test, 2), 1), "--test")
        task = GlobalTraining(self._learner, self._strategy, test, Facts.of(self.job).target_unit)
        training = self.job.settings.training
        if training.early_stopping and test is None:
            raise InputError("training.early_stopping goes by the coordinator's test set. Give one with --test.")
        if training.early_stopping and training.early_stopping_metric not in (
            known := task.evaluate(task.initial_state())
        ):
            raise InputError(
                f"training.early_stopping_metric is {training.early_stopping_metric}, but this model is scored by "
                f"{', '.join(known) or 'nothing finite'}."
            )
        return task

    def site_half(self, site: str, records: Records) -> LocalTraining:
        settings, learner = self.job.settings, self._learner
        first = records.take(torch.arange(1))
        if settings.private and self._clipper is None:
            self._clipper = preflight(learner, first, settings.privacy.clip)
        # DP-SGD leaves out a record that the model fails on. Better to hear of it now, so all are tried.
        _try_on(learner, in_order(records) if self._clipper else islice(in_order(records, 2), 1), site)
        if self._clipper:
            learner.module.train()
            with blaming("Training on a batch of one record (does the model call squeeze() with no dimension?)"):
                self._clipper.alone(learner.prepare(first))
        return LocalTraining(site, records, learner, self._clipper, self._strategy, settings.training)


@torch.no_grad()
def _try_on(learner: Learner, batches: Iterable[Batch], source: object) -> None:
    learner.module.eval()
    with blaming(f"Running the model and its loss on the records of {source}"):
        for batch in batches:
            with forgetting(learner.module):
                learner.mean_loss(learner.prepare(batch))


def _choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this build of PyTorch finds no CUDA device. Use --device cpu or auto.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
