"""Opens a run folder again. Nothing in the folder decides what code is run."""

from dataclasses import replace
from pathlib import Path

from tabir.training import Training
from tabir_core.errors import InputError
from tabir_core.job.code import is_reference
from tabir_core.job.job import Job
from tabir_core.job.terms import differences
from tabir_core.tensor_files import DamagedFileError, load_tensors
from tabir_server.run_folder import RunFolder

# The keys that may name a file of the job's own.
FILE_KEYS = {
    "model": ("factory", "loss", "weights"),
    "data": ("loader", "tokenizer"),
    "strategy": ("name",),
    "aggregation": ("method",),
}


def open_run(run: Path, job_file: Path | None, device: str = "cpu") -> Training:
    """The run's job, with the final weights in its model. `job_file` is the user's own copy, beside its code."""
    if not (run / "summary.json").is_file() or not (run / "job.toml").is_file():
        raise InputError(f"{run} is not the folder of a run that has ended. Give the --out of `simulate` or `server`.")
    folder, stored = RunFolder(run), Job.load(run / "job.toml")
    files = {
        (table, key): name
        for (table, key), name in _named(stored).items()
        if name and (is_reference(name) or key == "weights")
    }
    job = stored
    if job_file:
        # Every file comes from the user's copy. The other settings are the run's, which `--set` may have changed.
        own, tables = _named(Job.load(job_file)), {table: dict[str, str | None]() for table in FILE_KEYS}
        for table, key in [*files, ("data", "loader"), ("data", "tokenizer")]:
            tables[table][key] = own[table, key]
        job = replace(stored.changed(**tables), path=job_file)
    elif files:
        (table, key), name = next(iter(files.items()))
        raise InputError(
            f"{run} was made with a file of the job's own ({table}.{key} is {name}). Pass --job with the job file: "
            "code is never loaded from a run folder."
        )
    training = Training(job, device)
    if training.agreement.digest != folder.summary().job_digest:
        newest = folder.checkpoints.newest()
        how = f": {differences(newest[0].terms, training.agreement.terms, 'in the run', 'now')}" if newest else ""
        raise InputError(f"{job.path} is not the job that {run} ran{how}. Use the files as they were.")
    try:
        training.learner.module.load_state_dict(load_tensors(run / "model.safetensors")[0])
    except DamagedFileError as error:
        raise InputError(f"{error} Resuming the run writes it again.") from error
    return training


def _named(job: Job) -> dict[tuple[str, str], str | None]:
    return {(table, key): getattr(getattr(job.settings, table), key) for table in FILE_KEYS for key in FILE_KEYS[table]}
