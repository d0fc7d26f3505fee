"""A generator for one table, with no federation."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tabir.standalone.one_table import NAME, job_for_one, run_alone
from tabir.tasks.halves import halves_of
from tabir_client.contributor import Contributor
from tabir_core.data.loading import load_records
from tabir_core.devices import choose_device
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.storage import locked
from tabir_server.run_folder import RunFolder
from tabir_synth.ctgan.training import train
from tabir_synth.generator import FILE, Generator
from tabir_synth.loading import load_generator

# Is told how much is done, and of how much.
OnProgress = Callable[[int, int], None]


def job_for(schema: Path, privacy: dict[str, Any], label: str | None = None) -> Job:
    return job_for_one("synthesize", schema, data={"schema": str(schema), "label": label}, privacy=privacy)


@contextmanager
def run_folder(save: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tabir-") as scratch, locked(run := save or Path(scratch)):
        # Resuming a finished run would give the old rows, whatever the records are now.
        is_unfinished = (run / "summary.json").exists() and not RunFolder(run).summary().is_final
        if (run / FILE).exists() and not is_unfinished:
            raise InputError(f"{run} holds a generator already. Draw from it with `tabir sample`, or --save elsewhere.")
        yield run


def marginals(
    job: Job, data: Path, run: Path, state: Path | None, max_epsilon: float | None, on_progress: OnProgress
) -> Generator:
    """An unfinished run in `run` is resumed, if the ledger that it was charged to is there."""
    run_alone(job, data, run, state, max_epsilon, lambda record: on_progress(record.round, job.settings.rounds))
    return load_generator(run)


def ctgan(
    job: Job,
    data: Path,
    run: Path,
    state: Path | None,
    max_epsilon: float | None,
    steps: int | None,
    device: str,
    on_progress: OnProgress,
) -> Generator:
    assert job.schema is not None and not job.settings.private
    halves, where, records = halves_of(job), choose_device(device), load_records(job, data)
    if (run / "checkpoints").exists():
        raise InputError(f"{run} holds a run of another job. Choose another folder.")
    if state:
        # The ledger must learn that its total is now unbounded, and may refuse.
        with locked(state, mode=0o700):
            Contributor(halves.agreement, halves.site_half(NAME, records), state, max_epsilon, None).join()
    values = records.take(torch.arange(len(records))).inputs.numpy()
    generator = train(job.schema, values, where, steps, on_step=on_progress)
    generator.save(run)
    return generator
