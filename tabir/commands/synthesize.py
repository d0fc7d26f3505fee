"""A generator for one table or one set of images, with no federation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabir.commands.one_table import LedgerOptions, LocalRun, job_for_one, local_run
from tabir_client.results import copy_files
from tabir_client.update_producer import compute_release
from tabir_core.agreement import Agreement
from tabir_core.data.records import Records
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.storage import locked, read_file
from tabir_core.summary import SUMMARY, Summary
from tabir_ingest.loading import load_records
from tabir_server.events import Listener
from tabir_tasks.registry import builder_for
from tabir_tasks.synthesis.ctgan.task import CtganTask
from tabir_tasks.synthesis.gan.generator import Gan
from tabir_tasks.synthesis.gan.networks import Shape
from tabir_tasks.synthesis.gan.recipe import STEPS
from tabir_tasks.synthesis.gan.task import GanTask
from tabir_tasks.synthesis.generator import TABLE, Generator
from tabir_tasks.synthesis.loading import load_generator
from tabir_tasks.synthesis.saving import FILE

log = logging.getLogger(__name__)

# What --save gets of a run.
SAVED = (FILE, TABLE, "rounds.jsonl", SUMMARY)


def job_for(schema: Path, privacy: dict[str, Any], label: str | None = None) -> Job:
    return job_for_one("synthesize", data={"schema": str(schema), "label": label}, privacy=privacy)


@dataclass(frozen=True)
class Fitted:
    generator: Generator | Gan
    # What the records have spent in all, as a sentence.
    total: str


@dataclass(frozen=True)
class Fitting:
    """Each method fits a generator, or finds the one that the same job has paid for on the same records."""

    data: Path
    # The keys of a job's `[privacy]`.
    privacy: dict[str, Any]
    ledger: LedgerOptions
    # A folder for a copy of the generator.
    save: Path | None
    listener: Listener

    def marginals(self, job: Job) -> Fitted:
        builder = builder_for(job)
        with self._opened(builder.agreement, load_records(job, self.data), _precisions(job)) as run:
            if not _is_fitted(run):
                run.run_rounds(builder, self.listener)
            return self._finished(run)

    def ctgan(self, job: Job, steps: int | None, device: str) -> Fitted:
        return self._single_site(CtganTask(job, self.data, steps, device), _precisions(job))

    def gan(self, shape: Shape | None, steps: int | None, seed: int, device: str) -> Fitted:
        training = {"rounds": 1, "local_steps": steps or STEPS, "seed": seed}
        job = job_for_one("train", model={"factory": Gan.method}, training=training, privacy=self.privacy)
        task = GanTask(job, self.data, shape, device)
        return self._single_site(task, repr((task.real.names, task.real.form)))

    def _single_site(self, task: CtganTask | GanTask, about: str) -> Fitted:
        """Stores the generator, and then charges for it before it leaves the state folder."""
        fit: Callable[..., Generator | Gan] = partial(task.fit, listener=self.listener)
        with self._opened(task.agreement, task.records, about) as run:
            budget = run.budget()
            training, is_private = budget.training, budget.plan.guarantee is not None
            if not _is_fitted(run):
                run.require(budget, 1)
                (compute_release(training, 1, fit)[0] if is_private else fit(None)).save(run.folder)
            if is_private:
                training.charge(run.folder.name, training.account.plan.steps, training.records)
            return self._finished(run)

    @contextmanager
    def _opened(self, agreement: Agreement, records: Records, about: str) -> Iterator[LocalRun]:
        with (
            locked(self.save) if self.save else nullcontext(),
            local_run(agreement, self.data, records, self.ledger, about, self.save) as run,
        ):
            if self.save:
                _check_save(self.save, run)
            yield run

    def _finished(self, run: LocalRun) -> Fitted:
        if self.save:
            copy_files(run.folder, self.save, SAVED)
        return Fitted(load_generator(run.folder), run.total())


def _is_fitted(run: LocalRun) -> bool:
    if is_fitted := _holds_finished_generator(run.folder):
        log.info("This job has run on these records before. Its generator is used again, which costs nothing.")
    return is_fitted


def _precisions(job: Job) -> str:
    """The parts of the schema that a generator keeps, but that the digest leaves out."""
    columns = job.schema.columns.values() if job.schema else ()
    return repr([(column.decimals, column.format) for column in columns])


def _holds_finished_generator(folder: Path) -> bool:
    summary = Summary.read(folder)
    is_finished = summary.is_final if summary else not (folder / "checkpoints").exists()
    return is_finished and (folder / FILE).exists()


def _check_save(save: Path, run: LocalRun) -> None:
    """Refuses a folder in which saving would replace anything but this run's own files."""
    if _holds_finished_generator(save):
        if not ((run.folder / FILE).exists() and read_file(save / FILE) == read_file(run.folder / FILE)):
            raise InputError(
                f"{save} holds a generator already. Draw from it with `tabir sample`, or --save elsewhere."
            )
    elif (save / "checkpoints").exists():
        summary = Summary.read(save)
        if not (run.folder / "checkpoints").exists() or (summary and summary.job_digest != run.agreement.digest):
            raise InputError(
                f"{save} holds a run of another job, or of another ledger. Give its --state, or choose another folder."
            )
    elif taken := [name for name in SAVED if (save / name).exists()]:
        raise InputError(f"{save} holds a {taken[0]}, which --save would replace. Choose another folder.")
