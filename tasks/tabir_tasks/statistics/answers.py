"""From noised sums to `statistics.json`. Every figure is a `value` with the `low` and `high` of its 95% interval."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tabir_core.privacy.intervals import intervals
from tabir_core.tensors import Tensors
from tabir_tasks.statistics.questions import Axis, Questions

Figure = dict[str, Any]


def answers(questions: Questions, sums: Tensors, deviation: float) -> dict[str, Any]:
    count = partial(_count, deviation=deviation)
    columns: dict[str, dict[str, Any]] = {}
    for at, axis in enumerate(questions.columns):
        *counts, missing = sums[f"counts/{at}"].tolist()
        own = {"type": axis.column.type, "count": count(float(sums["rows"]) - missing, 2), "missing": count(missing)}
        if axis.edges is not None:
            parts = Tensors({name: sums[f"{name}/{at}"] for name in ("counts", "sum", "squares")}, rows=sums["rows"])
            own |= _numbers(axis, questions.quantiles, parts, deviation)
        histogram = [{"label": label} | count(number) for label, number in zip(axis.labels, counts, strict=True)]
        columns[axis.name] = own | {"histogram": histogram}
    tables = [
        {
            "columns": [axis.name for axis in axes],
            "labels": [[*axis.labels, None] for axis in axes],
            "counts": sums[f"table/{at}"].clamp(min=0).round(decimals=2).tolist(),
            "margin": round(1.96 * deviation, 2),
        }
        for at, axes in enumerate(questions.cross_tables)
    ]
    return {"rows": count(float(sums["rows"])), "columns": columns, "cross_tables": tables}


def _count(number: float, terms: int = 1, *, deviation: float) -> Figure:
    margin = 1.96 * deviation * terms**0.5
    return {name: round(max(0.0, number + by), 2) for name, by in (("value", 0), ("low", -margin), ("high", margin))}


def _numbers(axis: Axis, quantiles: list[float], sums: Tensors, deviation: float) -> dict[str, Any]:
    estimate = partial(_estimates, axis, quantiles)
    values, spread = estimate(sums), intervals(estimate, sums, deviation)

    def figure(name: str | float) -> Figure | None:
        if name not in spread:
            return None
        three = [values[name], *spread[name]]
        if isinstance(name, float):  # the histogram says nothing of where in its bin a quantile is
            three[1:] = _bin_of(axis, three[1])[0], _bin_of(axis, three[2])[1]
        is_date = axis.column.type == "datetime" and name != "variance"
        return dict(zip(("value", "low", "high"), map(axis.column.spell, three) if is_date else three, strict=True))

    return {
        "mean": figure("mean"),
        "variance": figure("variance"),
        "quantiles": {f"{q:g}": figure(q) for q in quantiles},
    }


def _estimates(axis: Axis, quantiles: list[float], sums: Tensors) -> dict[str | float, float]:
    assert axis.edges is not None
    (low, high), known = axis.column.bounds, float(sums["rows"] - sums["counts"][-1])
    if known < 0.5:
        return {}
    mean, square = np.clip(float(sums["sum"]) / known, -1, 1), (float(sums["squares"]) / known + 1) / 2
    half, below = (high - low) / 2, _cumulative(sums["counts"][:-1], known)
    found: dict[str | float, float] = {
        "mean": low + half * (mean + 1),
        "variance": half**2 * np.clip(square - mean**2, 0, 1),
    }
    return found | {q: float(np.clip(np.interp(q * known, below, axis.edges), low, high)) for q in quantiles}


def _cumulative(counts: Tensor, total: float) -> Tensor:
    """From 0 to `total`, and never falling. Clamping each count instead would add up the noise of the empty bins."""
    rising = torch.cat([counts.new_zeros(1), (counts + (total - counts.sum()) / len(counts)).cumsum(0)])
    return ((rising.cummax(0).values + rising.flip(0).cummin(0).values.flip(0)) / 2).clamp(0, total)


def _bin_of(axis: Axis, value: float) -> list[float]:
    assert axis.edges is not None
    at = int(torch.bucketize(value, axis.edges[1:-1], right=True))
    inset = 0.5 * (axis.column.type == "integer")
    return [min(value, float(axis.edges[at]) + inset), max(value, float(axis.edges[at + 1]) - inset)]
