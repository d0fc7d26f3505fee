"""Public facts about the records, which built-in models need: declared in the job, or inferred in a simulation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from tabir_core.data.records import Batch, Records, in_order
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.keys import DataSettings

MOST_INFERRED_CLASSES = 10_000


@dataclass(frozen=True)
class Facts:
    shape: tuple[int, ...] | None
    # The number of classes, or of numbers to predict.
    outputs: int | None
    classes: list[str] | None
    # A table's numeric label is learnt on a scale of -1 to 1. This is one unit of that, in the label's own.
    target_unit: float = 1.0
    # Whether a record has any number of the classes, and not just one.
    multilabel: bool = False

    @classmethod
    def of(cls, job: Job) -> "Facts":
        data = job.settings.data
        if job.schema is None or not data.labels:
            shape = tuple(data.shape) if data.shape else None
            return cls(shape, data.class_count or data.outputs, data.class_names, multilabel=bool(data.multilabel))
        shape = (sum(column.width for column in job.schema.inputs(data.labels).values()),)
        if len(data.labels) > 1:
            return cls(shape, len(data.labels), data.labels, multilabel=True)
        if (label := job.schema.columns[data.labels[0]]).type == "category":
            return cls(shape, len(label.categories), label.categories)
        return cls(shape, 1, None, (label.bounds[1] - label.bounds[0]) / 2)


def infer(job: Job, sources: Iterable[Records]) -> DataSettings:
    """The job's `[data]`, with what it leaves out read from the records. Only a simulation holds them all."""
    data = job.settings.data
    if job.schema or (data.shape and data.range and (data.classes or data.outputs)):
        return data
    found: dict[str, object] = {}
    low, high, last_class = math.inf, -math.inf, 1
    for batch in (batch for records in sources for batch in in_order(records)):
        if isinstance(batch.inputs, Tensor):
            low, high = min(low, float(batch.inputs.min())), max(high, float(batch.inputs.max()))
            found |= {"shape": list(batch.inputs.shape[1:]) or None, "range": [math.floor(low), math.ceil(high)]}
        if batch.targets.is_floating_point():
            found["outputs"] = batch.targets[0].numel()
        else:
            found["classes"] = (last_class := max(last_class, int(batch.targets.max()))) + 1
    is_yes_or_no = last_class == 1 and not job.settings.model.loss  # only a job's own loss knows what its labels mean
    if is_yes_or_no and _has_many_labels(batch) and data.class_count in (None, batch.targets.shape[1]):
        found |= {"classes": batch.targets.shape[1], "multilabel": True}
    if last_class >= MOST_INFERRED_CLASSES and not data.classes:
        raise InputError(
            f"The labels are integers up to {last_class}, which would mean as many classes. "
            "Store them as floats to predict a number, or set data.classes."
        )
    if data.classes or data.outputs:
        found = {key: value for key, value in found.items() if key not in ("classes", "outputs")}
    if {"classes", "outputs"} <= found.keys():
        raise InputError("Some files have integer labels (classes) and others floats (numbers). Store them alike.")
    return DataSettings.model_validate(found | data.model_dump(by_alias=True, exclude_none=True))


def _has_many_labels(batch: Batch) -> bool:
    """A row of labels is one for each class, unless there is one for each position of the inputs."""
    targets, inputs = batch.targets, batch.inputs
    is_sequence = (
        isinstance(inputs, Tensor)
        and inputs.shape[-1] == targets.shape[-1]
        and (inputs.dim() > 2 or not inputs.is_floating_point())
    )
    return targets.dim() == 2 and targets.shape[1] > 1 and not targets.is_floating_point() and not is_sequence
