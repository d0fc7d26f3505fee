"""How a run ended: `summary.json`, in the run folder and at every site."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from tabir_core.storage import write_file

StopReason = Literal["completed", "early_stopping", "budget", "quorum", "diverged", "interrupted"]

SHARES, WIDEST_INTERVAL = ("accuracy", "auc"), 0.4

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


class SiteScores(BaseModel):
    """On the held-out records of these sites together. Under DP, each figure is noised."""

    format: Literal[1] = 1
    model_round: int
    sites: list[str]
    rows: float = 0.0
    metrics: dict[str, float] = {}
    # 95%, for the noise alone.
    intervals: dict[str, tuple[float, float]] = {}
    # A row for each true class, and a column for each predicted one.
    confusion: list[list[float]] | None = None
    count_margin: float = 0.0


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
    site_scores: SiteScores | None = None

    @classmethod
    def read(cls, folder: Path) -> "Summary | None":
        """None unless the folder holds a whole one."""
        try:
            return cls.model_validate_json((folder / "summary.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, folder: Path) -> None:
        write_file(folder / "summary.json", self.model_dump_json(indent=2) + "\n")

    def with_site_scores(self, scores: SiteScores) -> "Summary":
        """They fill in the metrics that the coordinator has none of its own for, but not a share that noise drowns."""
        drowned = {
            name for name, (low, high) in scores.intervals.items() if name in SHARES and high - low > WIDEST_INTERVAL
        }
        added = {name: value for name, value in scores.metrics.items() if name not in {*self.metrics, *drowned}}
        source = f"the held-out records of {len(scores.sites)} sites" + ", with noise" * bool(scores.count_margin)
        sources = self.metric_sources | dict.fromkeys(added, source)
        return self.model_copy(
            update={"metrics": self.metrics | added, "metric_sources": sources, "site_scores": scores}
        )

    @property
    def is_final(self) -> bool:
        """Whether resuming would add nothing."""
        return self.stop_reason in ("completed", "early_stopping")

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("quorum", "diverged")
