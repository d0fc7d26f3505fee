"""How a run ended: `summary.json`, in the run folder and at every site."""

from typing import Literal

from pydantic import BaseModel

StopReason = Literal["completed", "early_stopping", "budget", "quorum", "diverged", "interrupted"]

MEANINGS: dict[StopReason, str] = {
    "completed": "All rounds were completed.",
    "early_stopping": "The score on the test set stopped improving.",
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
    # The round whose model is kept: the last, or with early stopping the best.
    model_round: int
    stop_reason: StopReason
    metrics: dict[str, float]
    metric_sources: dict[str, str]
    privacy: PrivacySummary
    aggregation: str
    # Each site's weight: its public row count under DP, its exact one otherwise.
    sites: dict[str, int]

    @property
    def is_final(self) -> bool:
        """Whether resuming would add nothing."""
        return self.stop_reason in ("completed", "early_stopping")

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("quorum", "diverged")
