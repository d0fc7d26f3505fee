"""The commands that run one party to a federation."""

import logging
from pathlib import Path
from typing import Annotated

from tabir.cli import options
from tabir.cli.ending import conclude
from tabir.cli.options import DeployedJob, Device, DeviceChoice, IdentityFolder, LogFormat, Logs, Metrics, setting
from tabir.cli.terminal import showing_rounds, stoppable
from tabir_core.errors import InputError

log = logging.getLogger(__name__)

RESULTS = {"train": "model.safetensors", "statistics": "statistics.json", "synthesize": "synthetic.csv"}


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
    from tabir.deployment.coordinator import run_server
    from tabir_core.job.job import Job

    loaded = Job.load(job)
    captured = options.rounds_to_capture(capture, capture_round, loaded.settings.rounds)
    with showing_rounds(loaded.settings.rounds, out if tensorboard else None) as show:
        summary = run_server(loaded, listen, identity, test, out, metrics, show, captured)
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
    max_epsilon: Annotated[float | None, setting("MAX_EPSILON", "E", "The cap on all jobs, from now on.")] = None,
    public_rows: Annotated[int | None, setting("PUBLIC_ROWS", "N", "The row count to make public.", min=1)] = None,
    metrics: Metrics = None,
    log_format: Logs = LogFormat.text,
) -> None:
    """Take part in a run as a site."""
    if max_epsilon is not None and not max_epsilon >= 0:
        raise InputError(f"--max-epsilon is a number from 0, or inf; not {max_epsilon}.")
    from tabir.deployment.site import SiteOptions, run_site
    from tabir.monitoring.inspection import scores_line
    from tabir_client.training.scoring import OwnScores
    from tabir_core.data.loading import load_records
    from tabir_core.job.job import Job
    from tabir_core.network.identity import Identity

    loaded = Job.load(job)
    own = Identity.load(identity, "site", loaded.settings.federation.pins)
    records, held_out = load_records(loaded, data), load_records(loaded, test) if test else None
    summary = run_site(
        loaded, server, own, records, state, SiteOptions(device.value, max_epsilon, public_rows, metrics, held_out)
    )
    if held_out and (own_scores := OwnScores.read(state)):
        line = scores_line(own_scores.metrics)
        log.info("On this site's %d held-out records, for its eyes only: %s", own_scores.rows, line)
    conclude(summary, state / RESULTS[loaded.settings.task])
