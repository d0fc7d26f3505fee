"""The commands that read what a run has written."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tabir.cli.logs import out
from tabir.cli.options import Overwrite, Tensorboard, check_out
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
    from tabir_deployment.monitoring.inspection import inspect

    try:
        found = inspect(folder)
    except InputError as error:
        raise RunError(str(error)) if check else error from None  # Docker reserves status 2 in a health check
    out.print(found.model_dump_json(indent=2) if as_json else "\n".join(found.lines()))
    raise Exit(1 if check and not found.is_healthy else 0)


def budget(
    state: Annotated[Path, Argument(help="A site's state folder.")],
    as_json: Annotated[bool, Option("--json", help="Print what another accountant needs to check the claim.")] = False,
) -> None:
    """Show the privacy that a site has spent."""
    from tabir_client.known_records import is_default
    from tabir_client.results import kept_runs
    from tabir_client.statement import statement

    found = statement(state)
    if as_json:
        print(json.dumps(found.model_dump(), indent=2))
        return
    _show_jobs(found, "job")
    if found.held_out:
        _show_jobs(found.held_out, "scoring")
    _show_total(found)
    if is_default(state):
        out.print(
            "Tabir made this ledger, so `statistics` and `synthesize` heed only a cap that --max-epsilon has set."
        )
    for folder, summary in kept_runs(state).items():
        out.print(f"The result of job {summary.job_digest:.12} after round {summary.rounds_completed} is in {folder}")


def _show_jobs(found: "Statement", kind: str) -> None:
    for job in found.jobs:
        # A baseline's digest is its job's, then words for its kind and a random suffix.
        name = " ".join([kind, job.digest[:12], *job.digest.split()[1:-1]])
        if job.epsilon is None:
            out.print(f"{name}  DP off")
        else:
            rows = f"  public rows {job.public_rows}" * (kind == "job")  # scoring has no count of its own
            out.print(
                f"{name}  {job.mode} DP  epsilon {job.epsilon:.3f} of {job.max_epsilon:g} at delta "
                f"{job.delta:g}  {job.steps} of {job.planned_steps} steps  noise {job.noise_multiplier:.3f}  "
                f"sample rate {job.sample_rate:.4f}{rows}"
            )
        if job.assumption:
            out.print(f"  provided that {job.assumption}")


def _show_total(found: "Statement") -> None:
    if not found.events:
        out.print("Nothing has been released.")
        return
    if found.epsilon is None:
        out.print("Total: unbounded, since a job ran without DP.", style="bold")
        return
    cap = "no cap" if found.max_epsilon is None else f"capped at {found.max_epsilon:g}"
    out.print(f"Total: epsilon {found.epsilon:.3f} at delta {found.delta:g} ({found.accountant}), {cap}.", style="bold")
    out.print(f"That is the most that any one {found.unit or 'row'} has spent, on all of the above together.")
    if found.epsilon_of_both and found.epsilon_of_both > found.epsilon:
        out.print("Scoring on records that are proven to be of other people adds nothing to the training beside it.")
    if found.room:
        out.print(
            f"A further job of epsilon up to {found.room:g} at this delta is sure to fit, and a larger one may: "
            "`tabir check JOB --data FILE --state STATE` tells."
        )
    elif found.room is not None:
        out.print("The cap leaves no room to count on for a further job. --max-epsilon raises it.")


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run folder, or several to compare.")],
    page: Annotated[
        Path | None, Option("--out", metavar="HTML", help="By default comparison.html in the first.")
    ] = None,
    tensorboard: Tensorboard = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a run's report.html again, or compare several runs."""
    from tabir_deployment.monitoring.tensorboard import writing_scalars
    from tabir_server.run_folder import RunFolder
    from tabir_web.report import write_comparison, write_report

    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name a file that ends in .html, not {page}.")
    if page:
        check_out(page, overwrite)
    page = write_comparison(runs, page or runs[0] / "comparison.html") if len(runs) > 1 else write_report(runs[0], page)
    for run in runs if tensorboard else ():
        with writing_scalars(run) as write:
            for record in RunFolder(run).records():
                write(record)
    out.print(f"See {page}")
