"""Builds the two halves of the training task from a job, for the coordinator and the sites to run."""

import torch

from tabir.plugins import load_aggregation, load_strategy
from tabir.rehearsal import rehearse
from tabir_client.training.clipping import Clipper
from tabir_client.training.preflight import preflight
from tabir_client.training.task import LocalTraining
from tabir_core.agreement import Agreement
from tabir_core.data.facts import Facts
from tabir_core.data.records import Records, in_order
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
            _try_on(self._learner, test, "--test", every_record=False)
        return GlobalTraining(self._learner, self._strategy, test, Facts.of(self.job).target_unit)

    def site_half(self, site: str, records: Records) -> LocalTraining:
        settings, learner = self.job.settings, self._learner
        if settings.private and self._clipper is None:
            self._clipper = preflight(learner, records.take(torch.arange(1)), settings.privacy.clip)
        # Under DP, a record that made a later step fail would show that it had been sampled.
        _try_on(learner, records, site, every_record=settings.private)
        return LocalTraining(site, records, learner, self._clipper, self._strategy, settings.training)


@torch.no_grad()
def _try_on(learner: Learner, records: Records, source: object, *, every_record: bool) -> None:
    learner.module.eval()
    with blaming(f"Running the model and its loss on the records of {source}"):
        for batch in in_order(records, 256 if every_record else 2):
            learner.mean_loss(learner.prepare(batch))
            if not every_record:
                break


def _choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this build of PyTorch finds no CUDA device. Use --device cpu or auto.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
