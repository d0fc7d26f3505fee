"""The commands that one party runs on its own files, with no federation."""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tabir.cli.logs import out as console
from tabir.cli.options import Device, DeviceChoice, JobFile, Overrides, OwnJob, Run
from tabir_core.errors import InputError
from tabir_core.storage import read_file, replacing, write_file


class Mechanism(StrEnum):
    gaussian = "gaussian"
    laplace = "laplace"


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write job.toml.")],
    data: Annotated[Path | None, Option(metavar="FILE", help="A table, an .npz file or a folder of images.")] = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The column to predict; without a header, its number.")
    ] = None,
    sites: Annotated[int, Option(metavar="N", min=1, help="How many sites will take part.")] = 3,
) -> None:
    """Draft a job, and a table's schema."""
    from tabir.standalone.starting import start

    console.print("\n".join(start(folder, data, label, sites)))


def check(
    job: JobFile,
    data: Annotated[Path, Option(metavar="FILE", help="One site's records.")],
    test: Annotated[Path | None, Option(metavar="FILE", help="Its held-out records.")] = None,
    overrides: Overrides = None,
    public_rows: Annotated[int | None, Option(metavar="N", min=1, help="The row count to make public.")] = None,
) -> None:
    """Find a job's problems offline, and print its privacy plan."""
    from tabir.standalone import checking

    found = checking.check(job, data, test, overrides or [], public_rows)
    for line in found.plan:
        console.print(line)
    if len(problems := found.problems) > 1:
        raise InputError("\n".join([f"{len(problems)} problems.", *(f"- {problem}" for problem in problems)]))
    if problems:
        raise InputError(problems[0])
    console.print("No problem found.", style="bold")


def predict(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE", help="New records, in the form that was trained on.")],
    out: Annotated[Path, Option(metavar="CSV", help="For a row of predictions for each record.")],
    job: OwnJob = None,
    device: DeviceChoice = Device.auto,
) -> None:
    """Apply a run's model to new records."""
    from tabir.standalone import predicting
    from tabir_core.data.spreadsheets import csv_bytes

    refuse_overwriting(out, file, ".csv")
    write_file(out, csv_bytes(predicting.predict(run, job, file, device.value)), mode=0o600)
    console.print(f"See {out}")


def statistics(
    file: Annotated[Path, Argument(metavar="FILE", help="A table.")],
    schema: Annotated[Path, Option("--schema", metavar="SCHEMA", help="Its schema.")],
    out: Annotated[Path, Option(metavar="JSON", help="For the statistics, with their error bars.")],
    epsilon: Annotated[float, Option(metavar="E")] = 1.0,
    delta: Annotated[float | None, Option(metavar="D", help="For the Gaussian mechanism; by default 1e-6.")] = None,
    mechanism: Annotated[Mechanism, Option(case_sensitive=False)] = Mechanism.gaussian,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="By default all, which means more noise on each.")
    ] = None,
    cross: Annotated[list[str] | None, Option(metavar="NAME,NAME", help="Columns to count together.")] = None,
    unit: Annotated[str | None, Option(metavar="COLUMN", help="Protect each person, whom this column names.")] = None,
    state: Annotated[Path | None, Option(metavar="DIR", help="Keep a ledger of what this table has spent.")] = None,
    max_epsilon: Annotated[float | None, Option(metavar="E", min=0, help="The ledger's cap, from now on.")] = None,
) -> None:
    """Private counts, means, variances, histograms and quantiles of one table."""
    from tabir.standalone.one_table import job_for_one, run_alone
    from tabir_core.statistics.task import FILE

    refuse_overwriting(out, file, ".json")
    asked = {
        "mechanism": mechanism.value,
        "columns": column,
        "cross_tables": [names.split(",") for names in cross or ()],
    }
    job = job_for_one(
        "statistics",
        data={"schema": str(schema)},
        statistics=asked,
        privacy={"epsilon": epsilon, "delta": delta, "unit": unit},
    )
    # The file is opened first, so that no budget is spent on a result that cannot be written.
    with replacing(out) as partial, tempfile.TemporaryDirectory(prefix="tabir-") as run:
        run_alone(job, file, Path(run), state, max_epsilon)
        partial.write_bytes(read_file(Path(run, FILE)))
    console.print(f"See {out}")


def refuse_overwriting(out: Path, source: Path, suffix: str) -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out {out} would replace the records themselves. Choose another file.")
    if out.is_dir() or out.suffix.lower() != suffix:
        raise InputError(f"--out must name a file that ends in {suffix}, not {out}.")
