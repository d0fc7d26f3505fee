"""Facts about arrays or images that a private job leaves out, drafted from the records as a table's schema is."""

from collections.abc import Sequence
from itertools import count

from tabir_core.data.records import Records, in_order
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.keys import DataSettings
from tabir_ingest.bounds import rounded_outward

# A last class with fewer records than this could point to a person.
FEWEST_IN_LAST_CLASS = 10


def rounded(inferred: DataSettings, job: Job, sources: Sequence[Records]) -> DataSettings:
    """`inferred`, with the range and a rare last class rounded outward, unless the job gives them."""
    given, weights = job.settings.data, job.settings.training.class_weights
    changes: dict[str, object] = {}
    if inferred.range and not given.range:
        changes["range"] = [float(bound) for bound in rounded_outward(*inferred.range, is_whole=True)]
    if isinstance(classes := inferred.classes, int) and not (given.classes or inferred.multilabel):
        batches = (batch for records in sources for batch in in_order(records))
        in_last = sum(int((batch.targets == classes - 1).reshape(len(batch), -1).any(1).sum()) for batch in batches)
        is_named = len(weights) == classes if isinstance(weights, list) else str(classes - 1) in (weights or {})
        if in_last < FEWEST_IN_LAST_CLASS and not is_named:
            round_numbers = (lead * 10**power for power in count() for lead in (1, 2, 5))
            changes["classes"] = next(number for number in round_numbers if number >= classes)
    return inferred.model_copy(update=changes)


def as_draft(facts: DataSettings) -> DataSettings:
    return facts.model_copy(update={"reviewed": False})


def refuse_unreviewed(job: Job) -> None:
    """For a deployment, whose job file goes to other parties."""
    if job.settings.guarantee and job.settings.data.reviewed is False:
        raise InputError(
            f"{job.path}: the facts under [data] were drafted from records. Check that its shape, classes and range "
            "are public knowledge, then remove the line `reviewed = false`."
        )
