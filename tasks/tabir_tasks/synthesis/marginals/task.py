"""The coordinator's and the site's side of `task = "synthesize"`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.hook import Sum
from tabir_core.data.records import Records
from tabir_core.errors import ProtocolError
from tabir_core.job.job import Job
from tabir_core.privacy.intervals import deviation
from tabir_core.task import CoordinatorTask, Shapes, SiteTask, summed
from tabir_core.tensors import Tensors
from tabir_tasks.summing import Summing
from tabir_tasks.synthesis.generator import TABLE
from tabir_tasks.synthesis.lattice import lattices_of
from tabir_tasks.synthesis.marginals.estimation import Estimation, Schedule
from tabir_tasks.synthesis.marginals.generator import Marginals
from tabir_tasks.synthesis.marginals.queries import Questions, Room

# With DP off the counts are exact, but the method still needs a scale below which nothing matters.
LEAST_DEVIATION = 0.02


class Synthesis(CoordinatorTask):
    """Its state is an `Estimation`. It broadcasts a plan of tables, and the sites answer with their counts."""

    def __init__(self, job: Job) -> None:
        assert job.schema is not None
        self._settings, self._schema, self._lattices = job.settings, job.schema, lattices_of(job.schema)
        labels = [at for at, each in enumerate(self._lattices) if each.name in job.settings.data.labels]
        self._schedule = Schedule.of(job.settings.rounds, len(self._lattices), labels)
        self._room = room = Room.of(self._lattices)
        self.shapes = Shapes(
            room.plan, {"counts": summed((room.counts,), job.settings)}, room.generator, weighted=False
        )

    def site_task(self, records: Records) -> SiteTask:
        return _AtSite(self, records, private=self._settings.private)

    def questions(self, broadcast: Mapping[str, Tensor]) -> Questions:
        return Questions(broadcast, self._lattices, self._room)

    def initial_state(self) -> Tensors:
        return Estimation.start(self._lattices).tensors()

    def broadcast(self, state: Tensors, total_weight: int) -> Tensors:
        return Estimation.of(state, self._lattices).plan(self._schedule, self._room).tensors(self._room)

    def step(self, state: Tensors, total: Sum, round_number: int, total_weight: int) -> Tensors:
        noise = max(deviation(self._settings, Questions.SENSITIVITY, len(total.sites)), LEAST_DEVIATION)
        counts = total.mean["counts"].numpy() * total.weight
        answers = self.questions(self.broadcast(state, total_weight)).read(counts, noise, total.weight)
        estimation = Estimation.of(state, self._lattices).after(answers, self._schedule, self._room)
        return replace(estimation, rows=total_weight, deviation=noise / total.weight).tensors()

    def result(self, state: Tensors) -> Tensors:
        return Estimation.of(state, self._lattices).generator(self._room)

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        if int(result["rows"]) < 1:
            return
        generator = Marginals(self._schema, result)
        generator.save(folder)
        generator.write(folder / TABLE, self._settings.synthesis.rows or generator.rows, seed=0)  # alike at all parties


class _AtSite(Summing):
    def __init__(self, task: Synthesis, records: Records, *, private: bool) -> None:
        super().__init__(records, Questions.SENSITIVITY, private=private)
        self._task = task

    def sums(self, broadcast: Mapping[str, Tensor], shares: Tensor) -> Tensors:
        columns = self._records.take(torch.arange(len(self._records))).inputs.numpy().T
        return Tensors(counts=self._task.questions(broadcast).count(columns, shares.numpy()))

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        try:
            self._task.save(result, folder)
        except ValueError as error:
            raise ProtocolError(f"the run's generator is malformed: {error}") from error
