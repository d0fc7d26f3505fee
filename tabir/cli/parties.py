"""The commands that run one party to a federation."""

import logging
from pathlib import Path
from typing import Annotated

from tabir.cli import options
from tabir.cli.options import DeployedJob, Device, DeviceChoice, IdentityFolder, LogFormat, Logs, Metrics, setting
from tabir.cli.progress import conclude, showing_progress
from tabir.cli.terminal import stoppable
from tabir_core.errors import FinalRunError, RunError

log = logging.getLogger(__name__)


@stoppable
def server(
    job: DeployedJob,
    listen: Annotated[str, setting("LISTEN", "HOST:PORT", "Where to listen, such as 0.0.0.0:8443.")],
    identity: IdentityFolder,
    out: Annotated[Path, setting("OUT", "RUN", options.OUT)],
    test: Annotated[Path | None, setting("TEST", "FILE", options.TEST)] = None,
    capture: options.Capture = False,
    capture_round: options.CaptureRounds = None,
    tensorboard: options.Tensorboard = False,
    metrics: Metrics = None,
    log_format: Logs = LogFormat.text,
) -> None:
    """Coordinate a run."""
    from tabir_core.job.job import Job
    from tabir_deployment.coordinator import run_server
    from tabir_ingest.drafted_facts import refuse_unreviewed

    loaded = Job.load(job)
    refuse_unreviewed(loaded)
    with showing_progress(out if tensorboard else None) as show:
        summary = run_server(loaded, listen, identity, test, out, metrics, show, capture_round or capture)
    conclude(summary, out / "report.html")


@stoppable
def client(
    job: DeployedJob,
    server: Annotated[str, setting("SERVER", "HOST:PORT", "The coordinator, by a name in its certificate.")],
    identity: IdentityFolder,
    data: Annotated[Path, setting("DATA", "FILE", "This site's records.")],
    state: Annotated[Path, setting("STATE", "DIR", "Holds the privacy ledger. Keep one for each data set, for good.")],
    test: Annotated[Path | None, setting("TEST", "FILE", "Held-out records, to score the final model on.")] = None,
    device: DeviceChoice = Device.auto,
    max_epsilon: options.DeployedMaxEpsilon = None,
    public_rows: Annotated[int | None, setting("PUBLIC_ROWS", "N", "The row count to make public.", min=1)] = None,
    start_afresh: Annotated[bool, options.switch("START_AFRESH", options.AFRESH)] = False,
    metrics: Metrics = None,
    log_format: Logs = LogFormat.text,
) -> None:
    """Take part in a run as a site."""
    from tabir_client.known_records import KnownRecords
    from tabir_client.results import folder_of
    from tabir_core.job.job import Job
    from tabir_core.network.identity import Identity
    from tabir_deployment.monitoring.inspection import scores_line
    from tabir_deployment.site import SiteOptions, run_site
    from tabir_ingest.drafted_facts import refuse_unreviewed
    from tabir_ingest.loading import load_records
    from tabir_tasks.registry import task_of
    from tabir_tasks.scoring.site import OwnScores

    loaded = Job.load(job)
    refuse_unreviewed(loaded)
    own = Identity.load(identity, "site", loaded.settings.federation.pins)
    records, held_out = load_records(loaded, data), load_records(loaded, test) if test else None
    known = KnownRecords(data, records, is_table=loaded.schema is not None)
    known_test = KnownRecords(test, held_out, is_table=loaded.schema is not None) if test and held_out else None
    known.require_ledger(state, known_test, afresh=start_afresh, private=bool(loaded.settings.guarantee))
    chosen = SiteOptions(device.value, max_epsilon, public_rows, metrics, held_out)
    with known.using(state, known_test):
        summary = run_site(loaded, server, own, records, state, chosen)
    is_scored = summary.rounds_completed and (held_out or loaded.settings.data.holdout)
    if is_scored and (own_scores := OwnScores.read(state)):
        line = scores_line(own_scores.metrics)
        log.info("On this site's %d held-out records, for its eyes only: %s", own_scores.rows, line)
    # A site that is started again finds the same divergence, and no more budget.
    failure = RunError if summary.stop_reason == "quorum" else FinalRunError
    kept = folder_of(state, summary)
    conclude(summary, (kept if kept.exists() else state) / task_of(loaded).result_file, failure)
