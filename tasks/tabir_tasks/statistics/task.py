"""The coordinator's and the site's side of the statistics task."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.data.records import Records
from tabir_core.job.job import Job
from tabir_core.privacy.intervals import deviation
from tabir_core.storage import write_file
from tabir_core.task import CoordinatorTask, Shapes, SiteTask, summed
from tabir_core.tensors import Spec, Tensors
from tabir_tasks.statistics.answers import answers
from tabir_tasks.statistics.questions import Questions
from tabir_tasks.summing import Summing

FILE = "statistics.json"


class Statistics(CoordinatorTask):
    """Its state is the sums, and the number of `sites` in them. Nothing is broadcast."""

    def __init__(self, job: Job) -> None:
        self._settings, self.questions = job.settings, Questions(job)
        sums = {name: summed(shape, job.settings) for name, shape in self.questions.shapes.items()}
        self.shapes = Shapes({}, sums, sums | {"sites": Spec((), torch.float64)}, weighted=False)

    def site_task(self, records: Records) -> SiteTask:
        return _AtSite(self, records, private=self._settings.private)

    def deviation(self, sites: int) -> float:
        """Of the noise on any one count."""
        return deviation(self._settings, self.questions.sensitivity, sites)

    def initial_state(self) -> Tensors:
        return Tensors({name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in self.shapes.result.items()})

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors:
        return Tensors()

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors:
        return Tensors(total.mean * total.weight, sites=torch.tensor(len(total.sites), dtype=torch.float64))

    def result(self, state: Tensors) -> Tensors:
        return state

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        if (sites := int(result["sites"])) < 1:
            return
        settings, privacy = self._settings, self._settings.privacy
        guarantee = {
            "epsilon": privacy.epsilon,
            "delta": privacy.delta * (settings.mechanism == "gaussian"),
            "mechanism": settings.mechanism,
        }
        heading = {
            "format": 1,
            "sites": sites,
            "counts": "people" if settings.private and privacy.person_column else "rows",
            "privacy": {"mode": privacy.mode} | (guarantee if settings.private else {}),
        }
        found = answers(self.questions, Tensors(result), self.deviation(sites))
        write_file(folder / FILE, json.dumps(heading | found, indent=2, ensure_ascii=False) + "\n")


class _AtSite(Summing):
    def __init__(self, task: Statistics, records: Records, *, private: bool) -> None:
        super().__init__(records, task.questions.sensitivity, private=private)
        self._task = task

    def sums(self, broadcast: Mapping[str, Tensor], portions: Tensor) -> Tensors:
        return self._task.questions.sums(self._records.take(torch.arange(len(self._records))).inputs, portions)

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        self._task.save(result, folder)
