"""A generator for one table or one set of images, with no federation."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tabir.standalone.one_table import NAME, job_for_one, refuse_unless_affordable, run_alone, state_folder
from tabir.tasks.halves import halves_of
from tabir_client.spender import Spender
from tabir_core.aggregation.plain import Plain
from tabir_core.agreement import Agreement
from tabir_core.data.loading import load_records
from tabir_core.data.units import Units
from tabir_core.devices import choose_device
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.terms import terms_of
from tabir_core.storage import locked
from tabir_core.task import Shapes
from tabir_server.run_folder import RunFolder
from tabir_synth.ctgan.training import train as train_ctgan
from tabir_synth.gan.generator import Gan
from tabir_synth.gan.networks import Shape
from tabir_synth.gan.reading import read_real
from tabir_synth.gan.recipe import STEPS, Sampling
from tabir_synth.gan.training import train as train_gan
from tabir_synth.generator import Generator
from tabir_synth.loading import load_generator
from tabir_synth.saving import FILE


def job_for(schema: Path, privacy: dict[str, Any], label: str | None = None) -> Job:
    return job_for_one("synthesize", data={"schema": str(schema), "label": label}, privacy=privacy)


@contextmanager
def run_folder(save: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tabir-") as scratch, locked(run := save or Path(scratch)):
        # Resuming a finished run would give the old rows, whatever the records are now.
        is_unfinished = (run / "summary.json").exists() and not RunFolder(run).summary().is_final
        if (run / FILE).exists() and not is_unfinished:
            raise InputError(f"{run} holds a generator already. Draw from it with `tabir sample`, or --save elsewhere.")
        yield run


@dataclass(frozen=True)
class Fitting:
    """Each method leaves its generator in `run`."""

    data: Path
    # The keys of a job's `[privacy]`.
    privacy: dict[str, Any]
    run: Path
    state: Path | None
    max_epsilon: float | None
    # Is told how much is done, and of how much.
    on_progress: Callable[[int, int], None]

    def marginals(self, schema: Path, label: str | None) -> Generator:
        """An unfinished run is resumed, if the ledger that it was charged to is there."""
        job = job_for(schema, self.privacy, label)
        rounds = job.settings.rounds
        run_alone(job, self.data, self.run, self.state, self.max_epsilon, lambda at: self.on_progress(at.round, rounds))
        generator = load_generator(self.run)
        assert isinstance(generator, Generator)
        return generator

    def ctgan(self, schema: Path, steps: int | None, device: str) -> Generator:
        job = job_for(schema, self.privacy)
        assert job.schema is not None and not job.settings.private
        halves, where, records = halves_of(job), choose_device(device), load_records(job, self.data)
        self._refuse_other_run()
        with state_folder(job, self.state, self.max_epsilon) as state:
            # The ledger must learn that its total is now unbounded, and may refuse.
            Spender(halves.agreement, halves.site_half(NAME, records), state, self.max_epsilon).join()
        values = records.take(torch.arange(len(records))).inputs.numpy()
        generator = train_ctgan(job.schema, values, where, steps, on_step=self.on_progress)
        generator.save(self.run)
        return generator

    def gan(self, shape: Shape | None, steps: int | None, seed: int, device: str) -> Gan:
        """To the ledger it is one round of local steps, charged before the generator is written."""
        steps = steps or STEPS
        training = {"rounds": 1, "local_steps": steps, "seed": seed}
        job = job_for_one("train", model={"factory": Gan.method}, training=training, privacy=self.privacy)
        where, real = choose_device(device), read_real(self.data, shape, job.settings.privacy.person_column)
        self._refuse_other_run()
        agreement = Agreement(job.settings, terms_of(job, {}), Shapes({}, {}, {}), Plain())
        delta = job.settings.privacy.delta
        sampling = Sampling(len(Units(real.records, by_person=job.settings.private)), steps)
        with state_folder(job, self.state, self.max_epsilon) as state:
            spender = Spender(agreement, sampling, state, self.max_epsilon)
            spender.join()
            refuse_unless_affordable(spender, 1, state)
            generator = spender.spend(lambda gate: train_gan(real, gate, delta, steps, where, seed, self.on_progress))
        generator.save(self.run)
        return generator

    def _refuse_other_run(self) -> None:
        if (self.run / "checkpoints").exists():
            raise InputError(f"{self.run} holds a run of another job. Choose another folder.")
