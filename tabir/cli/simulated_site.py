"""The process of one site in `tabir simulate --transport grpc`."""

import logging
import os
import sys
import threading

from tabir.cli.terminal import reporting
from tabir_core.job.job import Job
from tabir_core.network.identity import Identity
from tabir_core.storage import locked
from tabir_deployment.site import SiteOptions, run_site
from tabir_simulation.processes import Assignment
from tabir_simulation.scenario import holdout_key


def _leave_with_the_simulation() -> None:
    """Standard input closes when the simulation ends, however it ends."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    assignment = Assignment.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_leave_with_the_simulation, daemon=True).start()
    scenario = assignment.scenario
    job = Job.load(scenario.job, scenario.overrides).with_data(assignment.facts)
    logging.getLogger("tabir_ingest").setLevel(logging.ERROR)  # the simulation has read these files and said it all
    records, held_out = scenario.partition(job, assignment.index)
    options = SiteOptions(scenario.device, scenario.max_epsilon, held_out=held_out, holdout_key=holdout_key(job))
    with locked(assignment.state, mode=0o700):
        run_site(job, assignment.server, Identity.load(assignment.identity, "site"), records, assignment.state, options)


if __name__ == "__main__":
    with reporting(logging.WARNING):
        main()
