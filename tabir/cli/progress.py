"""Shows a run's events to a person: lines, and on a terminal a bar beneath them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tabir.cli.logs import err, is_json, out

if TYPE_CHECKING:
    from tabir_server.events import Listener

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(scalars: Path | None = None, *, each_round: bool = True) -> Iterator["Listener"]:
    """Yields a listener that shows progress.

    Args:
        scalars: A run folder, to write TensorBoard's files into.
        each_round: Whether each round gets a line. Otherwise each tenth of the work does, where there is no bar.
    """
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    from tabir_deployment.monitoring.inspection import figures
    from tabir_deployment.monitoring.tensorboard import writing_scalars
    from tabir_server.events import RoundCompleted, RunEvent, RunStarted, StepCompleted

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    live = err.is_terminal and (out.is_terminal or not each_round) and not is_json()
    rounds = 0

    def show(event: RunEvent) -> None:
        nonlocal rounds
        match event:
            case RunStarted():
                rounds = event.rounds
                bar.update(task, total=rounds)
            case RoundCompleted(record) if each_round:
                done = f"round {record.round:>{len(str(rounds))}}/{rounds}"
                scores = figures(record.metrics, record.epsilon)
                line = f"{done}  {scores}  sites {len(record.sites)}  {record.seconds:.2f} s"
                if is_json():
                    log.info("%s", line, extra={"fields": {"event": "round"} | record.model_dump(exclude={"format"})})
                else:
                    (err if live else out).print(line)
                write(record)
                bar.update(task, completed=record.round)
            case RoundCompleted(record):
                show(StepCompleted(record.round, rounds))
            case StepCompleted(steps, total):
                bar.update(task, completed=steps, total=total)
                if not live and 10 * steps // total > 10 * (steps - 1) // total:
                    log.info("Fitting: %d of %d.", steps, total)

    with (
        Progress(*columns, console=err, transient=True, disable=not live, redirect_stdout=False) as bar,
        writing_scalars(scalars) as write,
    ):
        task = bar.add_task("", total=None)
        yield show
