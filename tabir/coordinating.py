"""Runs a coordinator in its folder: the part that `tabir server` and `tabir simulate` have in common."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tabir.report import write_report
from tabir.training import Training
from tabir_core.data.records import Records
from tabir_core.errors import InputError
from tabir_core.job.settings import Settings
from tabir_core.network.identity import Identity
from tabir_core.storage import locked, write_file
from tabir_server.coordinator import Coordinator
from tabir_server.run_folder import RoundRecord, RunFolder
from tabir_server.service import Service, serving
from tabir_server.switchboard import Switchboard

log = logging.getLogger(__name__)

OnRound = Callable[[RoundRecord], None]


@contextmanager
def coordinating(training: Training, identity: Identity, test: Records | None, out: Path) -> Iterator[Coordinator]:
    """Locks the run folder and resumes or starts the run in it. Whatever the run comes to, it gets a report."""
    task = training.coordinator_half(test)
    if (out / "job.toml").exists() and not (out / "checkpoints").exists():
        raise InputError(f"{out} holds a job.toml, which the run's own copy would replace. Choose another --out.")
    with locked(out):
        coordinator = Coordinator(training.agreement, task, RunFolder(out), identity)
        for name, content in training.job.files().items():
            write_file(out / name, content)
        log.info("%s", describe(training.job.settings))
        if coordinator.progress.round:
            log.info("Resuming after round %d.", coordinator.progress.round)
        try:
            yield coordinator
        except KeyboardInterrupt:
            if (out / "summary.json").exists():
                write_report(out)
            raise
        write_report(out)


@contextmanager
def listening(
    coordinator: Coordinator, listen: str, identity: Identity, out: Path
) -> Iterator[tuple[Switchboard, int]]:
    """The gRPC transport and its port."""
    switchboard = Switchboard(coordinator.roster)
    with serving(Service(switchboard, out), listen, identity) as port:
        yield switchboard, port


def describe(settings: Settings) -> str:
    privacy, spare = settings.privacy, settings.cohort - settings.quorum
    noise = f"DP-SGD at epsilon {privacy.epsilon:g}, delta {privacy.delta:g}" if settings.private else "No DP"
    return (
        f"{noise}; {settings.aggregation.method} aggregation. "
        f"A round needs {settings.quorum} of {settings.cohort} sites, "
        f"so it survives {spare} dropout{'s' * (spare != 1)}."
    )
