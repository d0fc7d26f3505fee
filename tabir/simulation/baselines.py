"""What federating gained: the same job on all records in one place, and at each site by itself."""

import logging
from collections.abc import Collection
from pathlib import Path

from tabir.report.stored import Baselines
from tabir.simulation import Simulation
from tabir.simulation.scenario import site_name
from tabir.simulation.trials import run_trial
from tabir.tasks.plugins import load_strategy
from tabir.tasks.training import Training
from tabir_audit.subject import among, without_masking
from tabir_core.data.records import Joined, Records
from tabir_core.data.units import Units
from tabir_core.errors import RunError
from tabir_core.job.job import Job
from tabir_core.storage import write_file
from tabir_core.tensors import pack

log = logging.getLogger(__name__)

MOST_SITES = 10


def add_baselines(simulation: Simulation, kinds: Collection[str], run: Path) -> Baselines:
    job, partitions, found = simulation.job, simulation.sources.deal(simulation.job), Baselines.read(run)
    if "pooled" in kinds and found.pooled is None:
        log.info("Training on all records in one place.")
        found.pooled = _score(simulation, Joined(simulation.sources.sets), job.settings.cohort)
    if "alone" in kinds and not found.alone:
        log.info("Training at each site by itself.")
        found.alone = {
            site_name(at): _score(simulation, partitions[at], 1) for at in range(min(len(partitions), MOST_SITES))
        }
    write_file(run / "baselines.json", found.model_dump_json(indent=2) + "\n")
    return found


def _score(simulation: Simulation, records: Records, stands_for: int) -> dict[str, float]:
    job = _for_one_site(simulation.job, records, stands_for)
    try:
        model = run_trial(job, [records], device=simulation.device).learner.read()
    except RunError as error:
        log.warning("%s", error)
        return {}
    return Training(job, simulation.device).coordinator_half(simulation.test).evaluate(pack(model))


def _for_one_site(job: Job, records: Records, stands_for: int) -> Job:
    """It takes the steps that the federation took, on as many records as `stands_for` sites would."""
    settings, training = job.settings, job.settings.training
    changes: dict[str, object] = {"early_stopping": None}
    if settings.shares_noise:  # a round is one step, and a site's optimiser lasts only a round
        rounds = min(training.rounds, 10)
        size = max(1, round(settings.privacy.sample_rate * len(Units(records))))
        changes |= {
            "rounds": rounds,
            "local_steps": training.rounds // rounds,
            "batch_size": size,
            "warmup_rounds": None,
        }
    else:
        changes["batch_size"] = training.batch_size * stands_for
    if load_strategy(job)[0].needs_single_updates:  # which are for choosing among several
        job = job.changed(strategy={"name": "fedavg"} | dict.fromkeys(settings.strategy.options))
    mode = "local" if settings.private else "off"
    return among(without_masking(job.changed(training=changes, privacy={"mode": mode})), 1)
