"""Keeps track of the round that scored best on the coordinator's test set."""

from tabir_core.task import EarlyStopping
from tabir_server.checkpoints import Progress, RoundRecord


def rank(record: RoundRecord, before: Progress, rule: EarlyStopping) -> tuple[RoundRecord | None, int]:
    """Returns the best round up to this one, which was scored, and how many scores since have not beaten it."""
    metric = rule.metric

    def merit(record: RoundRecord | None) -> float:
        if record is None or metric not in record.metrics:  # as it is when it was not finite
            return float("-inf")
        return record.metrics[metric] if rule.higher_is_better else -record.metrics[metric]

    return (record, 0) if merit(record) > merit(before.best) else (before.best, before.worse + 1)
