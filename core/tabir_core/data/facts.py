"""Public facts about the records, which built-in models need: declared in the job, or inferred in a simulation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from tabir_core.data.records import Records, in_order
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.settings import DataSettings

MOST_INFERRED_CLASSES = 10_000


@dataclass(frozen=True)
class Facts:
    shape: tuple[int, ...] | None
    # The number of classes, or of numbers to predict.
    outputs: int | None
    classes: list[str] | None
    # A table's numeric label is learnt on a scale of -1 to 1. This is one unit of that, in the label's own.
    target_unit: float = 1.0

    @classmethod
    def of(cls, job: Job) -> "Facts":
        data = job.settings.data
        if job.schema is None or data.label is None:
            classes = [str(code) for code in range(data.classes)] if data.classes else None
            return cls(tuple(data.shape) if data.shape else None, data.classes or data.outputs, classes)
        shape, label = (job.schema.width(data.label),), job.schema.columns[data.label]
        if label.type == "category":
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
