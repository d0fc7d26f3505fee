"""How a run ended: `summary.json`, in the run folder and at every site."""

from typing import Literal

from pydantic import BaseModel

StopReason = Literal["completed", "budget", "quorum", "diverged", "interrupted"]

MEANINGS: dict[StopReason, str] = {
    "completed": "All rounds were completed.",
    "budget": "Too few sites had privacy budget left for another round.",
    "quorum": "Too few sites took part for another round.",
    "diverged": "Training diverged: updates were not finite, or too large to sum.",
    "interrupted": "The run was interrupted. Running the same command again resumes it.",
}


class PrivacySummary(BaseModel):
    mode: str
    # The most that any site spent on this job. None where DP is off, and nothing bounds it.
    epsilon: float | None
    delta: float | None
    epsilon_by_site: dict[str, float]


class Summary(BaseModel):
    format: Literal[1] = 1
    run: str
    job_digest: str
    rounds_completed: int
    stop_reason: StopReason
    metrics: dict[str, float]
    metric_sources: dict[str, str]
    privacy: PrivacySummary
    aggregation: str
    # Each site's weight: its public row count under DP, its exact one otherwise.
    sites: dict[str, int]

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("quorum", "diverged")
