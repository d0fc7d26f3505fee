"""What a person sees: log lines, live progress, and one message when something is wrong."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from rich.console import Console

from tabir_core.errors import InputError, RunError, TabirError

if TYPE_CHECKING:
    from tabir_core.summary import Summary
    from tabir_server.run_folder import RoundRecord

PACKAGES = ("tabir", "tabir_server", "tabir_client", "tabir_core")

# Names and paths are people's text, so nothing is read as markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(self.format(record), style="yellow" if record.levelno >= logging.WARNING else "dim")


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


@contextmanager
def reporting(level: int = logging.INFO) -> Iterator[None]:
    """Surrounds a whole process. Exits with 2 on bad input, and 1 on a failed run."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Threads that spin while they wait starve each other wherever processes share cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(level)
    try:
        yield
    except TabirError as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def _stopping() -> Iterator[None]:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except KeyboardInterrupt as stop:
        err.print("Stopped. Run the same command again to resume.")
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))


# For commands that a signal may stop. They exit with 128 plus its number.
stoppable = _stopping()


@contextmanager
def showing_rounds(rounds: int) -> Iterator[Callable[["RoundRecord"], None]]:
    """A line for each round and, on a terminal, a bar beneath them."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    live = out.is_terminal and err.is_terminal
    with Progress(*columns, console=err, transient=True, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task("", total=rounds)

        def show(record: "RoundRecord") -> None:
            figures = _figures(record.metrics, record.epsilon)
            line = f"round {record.round:>{len(str(rounds))}}/{rounds}  {figures}  sites {len(record.sites)}"
            (err if live else out).print(f"{line}  {record.seconds:.2f} s")
            bar.update(task, completed=record.round)

        yield show


def conclude(summary: "Summary", files: Path) -> None:
    from tabir_core.summary import MEANINGS

    if summary.failed:
        raise RunError(
            f"{MEANINGS[summary.stop_reason]} {files.parent} holds the model of round {summary.rounds_completed}."
        )
    out.print(f"{MEANINGS[summary.stop_reason]}  {_figures(summary.metrics, summary.privacy.epsilon)}", style="bold")
    out.print(f"See {files}")


def _figures(metrics: dict[str, float], epsilon: float | None) -> str:
    shown = [f"{name} {value:.4f}" if abs(value) < 1e3 else f"{name} {value:.0f}" for name, value in metrics.items()]
    return "  ".join([*shown, "no DP" if epsilon is None else f"epsilon {epsilon:.2f}"])
