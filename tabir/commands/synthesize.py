"""A generator for one table or one set of images, with no federation."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tabir.commands.one_table import NAME, LedgerOptions, LocalRun, job_for_one, local_run
from tabir_client.results import copy_files
from tabir_client.update_producer import compute_release
from tabir_core.aggregation.plain import Plain
from tabir_core.agreement import Agreement
from tabir_core.data.records import Records
from tabir_core.data.units import Units
from tabir_core.devices import choose_device
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.terms import terms_of
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.storage import locked, read_file
from tabir_core.summary import SUMMARY, Summary
from tabir_core.task import Shapes
from tabir_ingest.loading import load_records
from tabir_tasks.registry import builder_for
from tabir_tasks.synthesis.ctgan.training import train as train_ctgan
from tabir_tasks.synthesis.gan.generator import Gan
from tabir_tasks.synthesis.gan.networks import Shape
from tabir_tasks.synthesis.gan.reading import read_real
from tabir_tasks.synthesis.gan.recipe import STEPS, Sampling
from tabir_tasks.synthesis.gan.training import train as train_gan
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
    # Is told how much is done, and of how much.
    on_progress: Callable[[int, int], None]

    def marginals(self, job: Job) -> Fitted:
        builder, rounds = builder_for(job), job.settings.rounds

        def fit(run: LocalRun) -> None:
            run.run_rounds(builder, lambda record: self.on_progress(record.round, rounds))

        return self._fitted(builder.agreement, load_records(job, self.data), _precisions(job), fit)

    def ctgan(self, job: Job, steps: int | None, device: str) -> Fitted:
        schema = job.schema
        assert schema is not None and not job.settings.private
        builder, where, records = builder_for(job), choose_device(device), load_records(job, self.data)

        def fit(run: LocalRun) -> None:
            # The ledger must learn that its total is now unbounded, and may refuse.
            run.budget(builder.site_task(NAME, records)).join()
            values = records.take(torch.arange(len(records))).inputs.numpy()
            train_ctgan(schema, values, where, steps, on_step=self.on_progress).save(run.folder)

        return self._fitted(builder.agreement, records, _precisions(job), fit)

    def gan(self, shape: Shape | None, steps: int | None, seed: int, device: str) -> Fitted:
        """To the ledger it is one round of local steps, charged before the generator leaves the state folder."""
        steps = steps or STEPS
        training = {"rounds": 1, "local_steps": steps, "seed": seed}
        job = job_for_one("train", model={"factory": Gan.method}, training=training, privacy=self.privacy)
        where, real = choose_device(device), read_real(self.data, shape, job.settings.privacy.person_column)
        sampling = Sampling(len(Units(real.records, by_person=job.settings.private)), steps)

        def train(mechanism: NoiseMechanism | None) -> Gan:
            return train_gan(real, mechanism, job.settings.privacy.delta, steps, where, seed, self.on_progress)

        def fit(run: LocalRun) -> None:
            budget = run.budget(sampling)
            run.require(budget, 1)
            (compute_release(budget.training, train)[0] if job.settings.private else train(None)).save(run.folder)

        def charge(run: LocalRun) -> None:
            if job.settings.private:
                budget = run.budget(sampling).training
                budget.charge(run.folder.name, steps, budget.records)

        agreement = Agreement(job.settings, terms_of(job, {}), Shapes({}, {}, {}), Plain())
        return self._fitted(agreement, real.records, repr((real.names, real.form)), fit, charge)

    def _fitted(
        self,
        agreement: Agreement,
        records: Records,
        about: str,
        fit: Callable[[LocalRun], None],
        charge: Callable[[LocalRun], None] = lambda run: None,
    ) -> Fitted:
        """`fit` leaves a generator in the run's folder. `charge` pays for a stored one, unless that has been done."""
        with (
            locked(self.save) if self.save else nullcontext(),
            local_run(agreement, self.data, records, self.ledger, about, self.save) as run,
        ):
            if self.save:
                _check_save(self.save, run)
            if _holds_finished_generator(run.folder):
                log.info("This job has run on these records before. Its generator is used again, which costs nothing.")
            else:
                fit(run)
            charge(run)
            if self.save:
                copy_files(run.folder, self.save, SAVED)
            return Fitted(load_generator(run.folder), run.total())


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
