"""A job on a single table, with no federation: the same engine and ledger, for one site in this process."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tabir.deployment.coordinator import OnRound
from tabir.simulation.direct import DirectTransport
from tabir.tasks.halves import halves_of
from tabir_client.site import Site
from tabir_client.spender import Spender
from tabir_core.data.loading import load_records
from tabir_core.errors import InputError, RunError
from tabir_core.job.job import Job
from tabir_core.network.authority import Authority
from tabir_core.storage import locked
from tabir_core.summary import MEANINGS, Summary
from tabir_server.coordinator import Coordinator
from tabir_server.run_folder import RunFolder

log = logging.getLogger(__name__)

NAME = "table"


def job_for_one(task: str, **tables: dict[str, Any]) -> Job:
    """Keys that are None keep their defaults."""
    given = {name: {key: value for key, value in table.items() if value is not None} for name, table in tables.items()}
    alone = {"task": task, "federation": {"sites": 1}, "aggregation": {"method": "plain"}}
    return Job.of(alone | given, Path("the options"))


@contextmanager
def state_folder(job: Job, state: Path | None, max_epsilon: float | None) -> Iterator[Path]:
    if state is None and max_epsilon is not None:
        raise InputError("--max-epsilon caps a ledger's total. Say where that is kept, with --state.")
    if job.settings.private and state is None:
        log.info("Each run on these records spends its epsilon anew. --state keeps a ledger that adds them up.")
    with tempfile.TemporaryDirectory(prefix="tabir-") as scratch, locked(folder := state or Path(scratch), mode=0o700):
        yield folder


def refuse_unless_affordable(spender: Spender[Any], rounds: int, state: Path) -> None:
    if not spender.affords(rounds):
        raise InputError(
            f"The ledger in {state} does not allow all of this job, so nothing is spent. A job runs once, and all "
            "jobs together stay within a cap: for another job, raise --max-epsilon."
        )


def run_alone(
    job: Job,
    data: Path,
    out: Path,
    state: Path | None = None,
    max_epsilon: float | None = None,
    on_round: OnRound = lambda record: None,
) -> Summary:
    """The task's result is left in the run folder `out`."""
    halves, records, authority = halves_of(job), load_records(job, data), Authority.create()
    halves.try_out(records, data)
    with state_folder(job, state, max_epsilon) as state:
        site = Site(halves.agreement, halves.site_half(NAME, records), authority.site(NAME), state, max_epsilon)
        hello, task = site.hello(), halves.coordinator_half(None)
        coordinator = Coordinator(halves.agreement, task, RunFolder(out), authority.server(["127.0.0.1"]))
        # A run that was interrupted may have paid for its next round already.
        done = coordinator.progress.round
        refuse_unless_affordable(site.contributor, job.settings.rounds - done - bool(done), state)
        coordinator.roster.admit(NAME, hello)
        summary = coordinator.run(DirectTransport({NAME: site}), on_round)
    if not summary.is_final:
        raise RunError(MEANINGS[summary.stop_reason])
    return summary
