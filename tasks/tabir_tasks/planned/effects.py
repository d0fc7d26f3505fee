"""`effects.json`: what the planned model has learnt of each column, by name and in the column's own units."""

import math
from typing import Any

import torch

from tabir_core.data.facts import Facts
from tabir_core.data.schema import Column
from tabir_core.job.job import Job
from tabir_tasks.planned.interactions import importances
from tabir_tasks.planned.model import PlannedModel

FILE = "effects.json"


@torch.no_grad()
def effects_of(model: PlannedModel, job: Job) -> dict[str, Any]:
    """Returns each column's effect about its mean, the strongest first, and the pairs of columns that interact."""
    layout, facts = model.layout, Facts.of(job)
    weights, scale = model.weights.detach(), "log odds"
    if layout.kind == "number":
        weights, scale = weights * model.label_spread * facts.target_unit, "the label's own units"
    outputs = [variable.name for variable in layout.labels]
    if facts.classes and not facts.multilabel:
        outputs = facts.classes[-layout.outputs :]
    shares = _shares_above_noise(model)
    strengths = importances(layout, weights, shares).sqrt()
    columns = []
    for at in strengths.argsort(descending=True).tolist():
        variable, block = layout.inputs[at], layout.blocks[at]
        column = job.schema.columns[variable.name] if job.schema else None
        effects = weights[block] - shares[block] @ weights[block]
        values = range(variable.categories) or model.knots[layout.numbers.index(at)].unique().tolist()
        points = [{"value": _spelt(value, column), "at": None if variable.categories else value} for value in values]
        places = [*range(len(points)), -1]
        points.append({"value": None, "at": None})
        known = [
            point | {"share": float(shares[block][place]), "effect": effects[place].tolist()}
            for point, place in zip(points, places, strict=True)
            if shares[block][place] > 0 or point["at"] is not None
        ]
        columns.append({"name": variable.name, "strength": float(strengths[at]), "effects": known})
    return {"format": 1, "scale": scale, "outputs": outputs, "columns": columns, "pairs": _pairs(model, weights)}


def _shares_above_noise(model: PlannedModel) -> torch.Tensor:
    """Returns the features' shares of the rows. A gap or a category that noise alone could have counted gets 0."""
    shares = model.shares.detach().clone()
    for at, block in model.layout.blocks.items():
        categories = model.layout.inputs[at].categories
        # The largest of n normal draws is about the root of 2 log n.
        deviations = max(2.5, 0.5 + math.sqrt(2 * math.log(categories + 1)))
        least = max(1e-6, deviations * float(model.share_noise[int(categories > 0)]))
        counted = shares[block] if categories else shares[block][-1:]
        counted[counted < least] = 0
        shares[block] /= shares[block].sum().clamp(min=1e-12)
    return shares


def _spelt(value: float, column: Column | None) -> str:
    if column is None or column.type == "number":
        return f"{float(f'{value:.4g}'):.12g}"
    return column.spell(value)


def _pairs(model: PlannedModel, weights: torch.Tensor) -> list[dict[str, Any]]:
    layout = model.layout
    names: dict[int, str] = {}
    for at, block in layout.blocks.items():
        names |= dict.fromkeys(model.factors[block].any(0).nonzero()[:, 0].tolist(), layout.inputs[at].name)
    variances: dict[tuple[str, str], float] = {}
    for (first, second), weight in zip(model.products.long().T.tolist(), weights[layout.product_block], strict=True):
        if weight.any() and first in names and second in names:
            pair = names[first], names[second]
            variances[pair] = variances.get(pair, 0.0) + float(weight.square().sum())
    strongest = sorted(variances, key=variances.__getitem__, reverse=True)
    return [{"columns": list(pair), "strength": variances[pair] ** 0.5} for pair in strongest]
