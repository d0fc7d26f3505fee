"""A job with its model, a way to run a job, and the variations of one that audits and baselines run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tabir_core.data.records import Records
from tabir_core.job.job import Job
from tabir_core.job.settings import Settings
from tabir_core.models.learner import Learner
from tabir_server.captures import Capture
from tabir_strategies.strategy import Strategy


@dataclass(frozen=True)
class Subject:
    job: Job
    # After a run, it holds the final weights.
    learner: Learner
    strategy: Strategy
    captures: Mapping[int, Capture] = field(default_factory=dict)


class Runner(Protocol):
    def __call__(
        self, job: Job, partitions: Sequence[Records], watch: Callable[[Capture], None] | None = None
    ) -> Subject:
        """Runs the job with the real coordinator and sites. `watch` is shown what the coordinator saw in each round."""


def without_masking(job: Job) -> Job:
    return job.changed(aggregation={"method": "plain"} | dict.fromkeys(job.settings.aggregation.options))


def undefended(job: Job) -> Job:
    """With neither DP nor masking. A job with shared noise takes one step a round, and still does."""
    training = {"local_steps": 1} if job.settings.steps_at_coordinator else {}
    return without_masking(job.changed(privacy={"mode": "off"}, training=training))


def among(job: Job, sites: int) -> Job:
    """With this many sites, all of which are in every round."""
    colluders = min(job.settings.privacy.colluders, max(0, sites - 2))
    return job.changed(
        federation={"sites": sites, "cohort": None, "quorum": sites, "pins": None}, privacy={"colluders": colluders}
    )


def defences_of(settings: Settings) -> str:
    noise = f"DP at epsilon {settings.privacy.epsilon:g}" if settings.guarantee else "no DP"
    return f"{noise} and {settings.aggregation.method} aggregation"
