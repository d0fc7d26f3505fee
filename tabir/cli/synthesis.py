"""`tabir synthesize` and `tabir sample`: a synthetic copy of one table, and more rows from its generator."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tabir.cli.logs import err, is_json
from tabir.cli.logs import out as console
from tabir.cli.options import Device, DeviceChoice
from tabir.cli.terminal import stoppable
from tabir_core.errors import InputError

log = logging.getLogger(__name__)

EPSILON = 1.0

Table = Annotated[Path, Option(metavar="FILE", help="For the synthetic rows: .csv, .tsv, .parquet or .xlsx.")]


class Method(StrEnum):
    marginals = "marginals"
    ctgan = "ctgan"


@stoppable
def synthesize(
    file: Annotated[Path, Argument(metavar="FILE", help="A table.")],
    schema: Annotated[Path, Option("--schema", metavar="SCHEMA", help="Its schema.")],
    out: Table,
    method: Annotated[Method, Option(case_sensitive=False, help="ctgan needs --no-privacy.")] = Method.marginals,
    epsilon: Annotated[float | None, Option(metavar="E", help="By default 1.")] = None,
    delta: Annotated[float | None, Option(metavar="D", help="By default 1e-6.")] = None,
    no_privacy: Annotated[bool, Option("--no-privacy", help="Add no noise, and give no guarantee.")] = False,
    rows: Annotated[int | None, Option(metavar="N", min=1, help="By default, about as many as FILE has.")] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="Spend more on this column's relations.")] = None,
    unit: Annotated[str | None, Option(metavar="COLUMN", help="Protect each person, whom this column names.")] = None,
    state: Annotated[Path | None, Option(metavar="DIR", help="Keep a ledger of what this table has spent.")] = None,
    max_epsilon: Annotated[float | None, Option(metavar="E", min=0, help="The ledger's cap, from now on.")] = None,
    save: Annotated[Path | None, Option(metavar="RUN", help="Keep the generator there, for `tabir sample`.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="How long ctgan trains.")] = None,
    device: DeviceChoice = Device.auto,
) -> None:
    """Make a synthetic copy of one table."""
    from tabir.standalone import synthesizing
    from tabir_synth.writing import check_destination

    if no_privacy and (epsilon is not None or delta is not None):
        raise InputError("--no-privacy adds no noise, so give either it or --epsilon and --delta.")
    if method is Method.ctgan and not no_privacy:
        raise InputError("ctgan gives no privacy guarantee. Accept that with --no-privacy, or use --method marginals.")
    if label if method is Method.ctgan else steps:
        raise InputError("--steps is for --method ctgan, and --label for marginals. Leave out the other's.")
    if any(out.exists() and given.exists() and out.samefile(given) for given in (file, schema)):
        raise InputError(f"--out {out} would replace the records themselves. Choose another file.")
    check_destination(out, rows)
    privacy = {"mode": "off"} if no_privacy else {"epsilon": EPSILON if epsilon is None else epsilon, "delta": delta}
    job = synthesizing.job_for(schema, privacy | {"unit": unit}, label)
    with synthesizing.run_folder(save) as run, _progress() as show:
        if method is Method.ctgan:
            generator = synthesizing.ctgan(job, file, run, state, max_epsilon, steps, device.value, show)
        else:
            generator = synthesizing.marginals(job, file, run, state, max_epsilon, show)
    generator.write(out, rows := rows or generator.rows, seed=0)
    spent = job.settings.privacy
    promise = "no privacy guarantee" if no_privacy else f"epsilon {spent.epsilon:g}, delta {spent.delta:g}"
    console.print(f"{rows:,} rows, {promise}. See {out}")


@stoppable
def sample(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that holds a generator.")],
    rows: Annotated[int, Option(metavar="N", min=1, help="How many to draw.")],
    out: Table,
    where: Annotated[
        list[str] | None, Option(metavar="CONDITION", help="Such as `sex=Female` or `age>=65`. All must hold.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help="The same seed draws the same rows.")] = None,
) -> None:
    """Draw more rows from a saved generator. That spends no privacy."""
    from tabir_synth.loading import load_generator

    load_generator(run).write(out, rows, where or (), seed)
    console.print(f"See {out}")


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn

    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    live = err.is_terminal and not is_json()
    with Progress(*columns, console=err, transient=True, disable=not live) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not live and 10 * done // total > 10 * (done - 1) // total:
                log.info("Fitting: %d of %d.", done, total)

        yield show
