"""Finds a job's task, and builds what the coordinator and the sites run for it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from tabir_core.agreement import Agreement
from tabir_core.data.records import Records
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.terms import terms_of
from tabir_core.task import CoordinatorTask, Shapes, SiteTask
from tabir_tasks.plugins import load_aggregation
from tabir_tasks.statistics.task import Statistics
from tabir_tasks.synthesis.task import synthesis
from tabir_tasks.training.builder import Training


class TaskBuilder(Protocol):
    job: Job
    agreement: Agreement

    @property
    def device(self) -> torch.device: ...

    def coordinator_task(self, test: Records | None, *, alone: bool = False) -> CoordinatorTask:
        """The coordinator's side of the task. `alone` says that no site's side will be built."""

    def try_out(self, records: Records, source: object) -> None:
        """Finds now, and not in a round, what cannot be done with these records. Call it before `site_task`."""

    def site_task(self, site: str, records: Records) -> SiteTask: ...

    def try_held_out(self, held_out: Sequence[Records], records: Sequence[Records]) -> None:
        """Likewise, before `scoring_task`. `records` are those that are trained on."""

    def scoring_task(self, held_out: Records) -> SiteTask: ...


class TableTask(CoordinatorTask, Protocol):
    """A task that only counts a table's rows. It is its own coordinator's side."""

    shapes: Shapes

    def site_task(self, records: Records) -> SiteTask: ...


TABLE_TASKS: dict[str, Callable[[Job], TableTask]] = {"statistics": Statistics, "synthesize": synthesis}


class Counting(TaskBuilder):
    device = torch.device("cpu")

    def __init__(self, job: Job) -> None:
        self.job, self.task = job, TABLE_TASKS[job.settings.task](job)
        aggregation, terms = load_aggregation(job)
        self.agreement = Agreement(job.settings, terms_of(job, terms), self.task.shapes, aggregation)

    def coordinator_task(self, test: Records | None, *, alone: bool = False) -> CoordinatorTask:
        if test is not None:
            raise self._no_model()
        return self.task

    def try_out(self, records: Records, source: object) -> None:
        """Whatever fits the schema can be counted."""

    def site_task(self, site: str, records: Records) -> SiteTask:
        return self.task.site_task(records)

    def try_held_out(self, held_out: Sequence[Records], records: Sequence[Records]) -> None:
        raise self._no_model()

    def scoring_task(self, held_out: Records) -> SiteTask:
        raise self._no_model()

    def _no_model(self) -> InputError:
        return InputError(f'task = "{self.job.settings.task}" has no model to score, so leave out the test records.')


def builder_for(job: Job, device: str = "cpu") -> TaskBuilder:
    return Training(job, device) if job.settings.task == "train" else Counting(job)
