"""Keeps track of the round that scored best on the coordinator's test set."""

from tabir_core.job.keys import TrainingSettings
from tabir_server.checkpoints import Progress, RoundRecord

HIGHER_IS_BETTER = {"accuracy"}


def rank(record: RoundRecord, before: Progress, settings: TrainingSettings) -> tuple[RoundRecord | None, int]:
    """The best round up to this one, which was scored, and how many scores since have not beaten it."""
    metric = settings.early_stopping_metric

    def merit(record: RoundRecord | None) -> float:
        if record is None or metric not in record.metrics:  # as it is when it was not finite
            return float("-inf")
        return record.metrics[metric] if metric in HIGHER_IS_BETTER else -record.metrics[metric]

    return (record, 0) if merit(record) > merit(before.best) else (before.best, before.worse + 1)
