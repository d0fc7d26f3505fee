"""`tabir client`: a site in its state folder, connected to the coordinator until the run ends."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tabir.monitoring.metrics import exporting
from tabir.monitoring.status import SiteStatus, publishing
from tabir.tasks.halves import halves_of
from tabir_client.connection import Connection, UnreachableError
from tabir_client.sides import Sides
from tabir_client.site import Site
from tabir_core.data.records import Records
from tabir_core.job.job import Job
from tabir_core.network.channel import split_address
from tabir_core.network.identity import Identity
from tabir_core.storage import locked
from tabir_core.summary import Summary

log = logging.getLogger(__name__)

# How long a site whose run is complete looks for a new one.
AFTERWARDS_SECONDS = 30.0


@dataclass(frozen=True)
class SiteOptions:
    """What a site's operator decides, whatever the job says."""

    device: str = "auto"
    max_epsilon: float | None = None
    public_rows: int | None = None
    metrics: str | None = None
    held_out: Records | None = None


def run_site(job: Job, server: str, identity: Identity, records: Records, state: Path, options: SiteOptions) -> Summary:
    split_address(server, "--server")
    halves, settings = halves_of(job, options.device), job.settings

    def status() -> SiteStatus:
        return SiteStatus(
            name=identity.name,
            server=server,
            connected=connection.is_admitted,
            round=site.round,
            rounds=settings.rounds,
            epsilon=site.spent if settings.private else None,
        )

    with locked(state, mode=0o700):
        halves.try_out(records, identity.name)
        task = halves.site_half(identity.name, records.on(halves.device))
        if options.held_out:
            halves.try_held_out([options.held_out], [records])
        scoring = halves.scoring_half(options.held_out) if options.held_out else None
        sides = Sides.of(records, options.held_out) if settings.private and halves.agreement.shapes.scores else None
        site = Site(halves.agreement, task, identity, state, options.max_epsilon, options.public_rows, scoring, sides)
        earlier, patience = _completed_run(site), settings.federation.patience
        connection = Connection(site, server, patience, min(patience, AFTERWARDS_SECONDS) if earlier else patience)
        try:
            with publishing(state, status), exporting(options.metrics, status):
                return connection.work()
        except UnreachableError as error:
            if earlier is None or error.was_admitted:
                raise
            log.info("This site has completed the job, and %s offers no new run of it.", server)
            return earlier


def _completed_run(site: Site) -> Summary | None:
    summary = Summary.read(site.folder)
    return summary if summary and summary.job_digest == site.agreement.digest and summary.is_final else None
