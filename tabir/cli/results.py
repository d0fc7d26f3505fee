"""The commands that read what a run has written."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tabir.cli.logs import out
from tabir.cli.options import Tensorboard
from tabir_core.errors import InputError, RunError

if TYPE_CHECKING:
    from tabir_client.statement import Statement


def status(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a site's state folder.")],
    as_json: Annotated[bool, Option("--json", help="Print it for a program.")] = False,
    check: Annotated[
        bool, Option("--check", help="Exit with 1 unless it is running and, if a site, connected.")
    ] = False,
) -> None:
    """Show who is connected, who is awaited, and how much time is left."""
    from tabir.monitoring.inspection import inspect

    try:
        found = inspect(folder)
    except InputError as error:
        raise RunError(str(error)) if check else error from None  # Docker reserves status 2 in a health check
    if as_json:
        out.print(found.model_dump_json(indent=2))
    else:
        out.print("\n".join(found.lines()))
    raise Exit(1 if check and not found.is_healthy else 0)


def budget(
    state: Annotated[Path, Argument(help="A site's state folder.")],
    as_json: Annotated[bool, Option("--json", help="Print what another accountant needs to check the claim.")] = False,
) -> None:
    """Show the privacy that a site has spent."""
    from tabir_client.statement import statement

    found = statement(state)
    if as_json:
        print(json.dumps(found.model_dump(), indent=2))
        return
    _show_budget(found)
    if found.held_out:
        out.print("The held-out records have a ledger of their own:")
        _show_budget(found.held_out)
    if found.epsilon_of_both and len(found.jobs) > 1:
        out.print(f"A record that has moved between the two has spent at most {found.epsilon_of_both:.3f}.")


def _show_budget(found: "Statement") -> None:
    for job in found.jobs:
        if job.epsilon is None:
            out.print(f"job {job.digest:.12}  DP off")
        else:
            out.print(
                f"job {job.digest:.12}  {job.mode} DP  epsilon {job.epsilon:.3f} of {job.max_epsilon:g} at delta "
                f"{job.delta:g}  {job.steps} of {job.planned_steps} steps  noise {job.noise_multiplier:.3f}  "
                f"sample rate {job.sample_rate:.4f}  public rows {job.public_rows}"
            )
        if job.assumption:
            out.print(f"  provided that {job.assumption}")
    if not found.jobs:
        out.print("Nothing has been released.")
    elif found.epsilon is None:
        out.print("Total: unbounded, since a job ran without DP.", style="bold")
    else:
        cap = "no cap" if found.max_epsilon is None else f"capped at {found.max_epsilon:g}"
        out.print(
            f"Total: epsilon {found.epsilon:.3f} at delta {found.delta:g} ({found.accountant}), {cap}.", style="bold"
        )


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run folder, or several to compare.")],
    page: Annotated[
        Path | None, Option("--out", metavar="HTML", help="By default comparison.html in the first.")
    ] = None,
    tensorboard: Tensorboard = False,
) -> None:
    """Write a run's report.html again, or compare several runs."""
    from tabir.monitoring.tensorboard import writing_scalars
    from tabir.report import write_comparison, write_report
    from tabir_server.run_folder import RunFolder

    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name a file that ends in .html, not {page}.")
    page = write_comparison(runs, page or runs[0] / "comparison.html") if len(runs) > 1 else write_report(runs[0], page)
    for run in runs if tensorboard else ():
        with writing_scalars(run) as write:
            for record in RunFolder(run).records():
                write(record)
    out.print(f"See {page}")
