"""The model: each column's bin is a softmax regression on the bins of the columns before it.

Of all the conditionals that have given tables with the earlier columns, such a regression has the most entropy, so it
invents no dependence that was not measured. Its likelihood needs only those tables and rows of the earlier columns,
which the model draws itself. So the columns are fitted in turn, each by a convex problem, and no record is needed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.marginals.histograms import project, totals
from tabir_tasks.synthesis.marginals.queries import Answer, Ints, Query

# The ridge on a usual table's weights, in deviations of its noise; and, in ridges, that between neighbouring bins.
RIDGE, SMOOTHING = 0.8, 2.0
LEAST_RIDGE = 1e-5
ITERATIONS = 30
# The logit of an empty bin.
NEVER = -1e9


@dataclass(frozen=True)
class Bins:
    """The bins of one column, which are the values that the model tells apart.

    Attributes:
        mass: Each bin's share of the rows.
        variance: The variance of each estimate in `mass`.
        groups: For each level of coarseness, each bin's group.
        is_ordered: Whether neighbouring bins hold neighbouring values.
        has_gaps: Whether the last bin is for missing values, and so is no other's neighbour.
    """

    mass: Floats
    variance: Floats
    groups: Ints
    is_ordered: bool
    has_gaps: bool = False

    def __len__(self) -> int:
        return len(self.mass)

    @property
    def logits(self) -> Tensor:
        return torch.from_numpy(self.mass).log().clamp(min=NEVER).float()


class Chain:
    """An autoregressive model of the columns' bins.

    Attributes:
        sizes: Each column's number of bins.
        weights: `weights[a, b]` is what bin a adds to the logit of a later column's bin b. A column's own first row
            holds its biases. Bins are numbered through all the columns.
    """

    def __init__(self, sizes: Sequence[int], weights: Tensor) -> None:
        self.sizes, self.weights, self._starts = sizes, weights, np.cumsum([0, *sizes]).tolist()

    @classmethod
    def independent(cls, columns: Sequence[Bins]) -> Self:
        """Returns the model in which each column follows its own histogram, independently of the others."""
        sizes = [len(bins) for bins in columns]
        chain = cls(sizes, torch.zeros(sum(sizes), sum(sizes)))
        for at, bins in enumerate(columns):
            chain._weights_of(at)[-1] = bins.logits
        return chain

    @classmethod
    def fitted(
        cls, columns: Sequence[Bins], answers: Mapping[Query, Answer], rows: int, rng: np.random.Generator
    ) -> Self:
        """Fits the model to the measured marginals, a column at a time. `rows` is how many to draw for the fit."""
        columns = _reconciled(columns, answers)
        chain, drawn = cls.independent(columns), torch.zeros(rows, len(columns), dtype=torch.int32)
        for at in range(len(columns)):
            if own := {query: answer for query, answer in answers.items() if query.other == at}:
                chain._weights_of(at).copy_(_regression(columns[: at + 1], own, chain._inputs(drawn, at)))
            drawn[:, at] = pick(chain.probabilities(drawn, at), rng)
        return chain

    def probabilities(self, drawn: Tensor, column: int) -> Tensor:
        """Returns each row's probabilities of the column's bins, given the bins drawn for the columns before it."""
        weights = self._weights_of(column).contiguous()
        return embedding_bag(self._inputs(drawn, column), weights, mode="sum").softmax(1)

    def draw(self, rows: int, rng: np.random.Generator) -> Tensor:
        """Samples rows of bins, a column at a time."""
        drawn = torch.zeros(rows, len(self.sizes), dtype=torch.int32)
        for column in range(len(self.sizes)):
            drawn[:, column] = pick(self.probabilities(drawn, column), rng)
        return drawn

    def _weights_of(self, column: int) -> Tensor:
        start = self._starts[column]
        return self.weights[: start + 1, start : self._starts[column + 1]]

    def _inputs(self, drawn: Tensor, column: int) -> Tensor:
        """Returns, for each row, which rows of the column's weights to add up."""
        inputs = drawn[:, : column + 1] + torch.tensor(self._starts[: column + 1], dtype=torch.int32)
        inputs[:, column] = self._starts[column]
        return inputs


def pick(chances: Tensor, rng: np.random.Generator) -> Tensor:
    """Samples one index for each row, in proportion to that row's `chances`."""
    cumulative = chances.cumsum(1)
    reach = torch.from_numpy(1 - rng.random((len(chances), 1), np.float32)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, reach)[:, 0]


def _reconciled(columns: Sequence[Bins], answers: Mapping[Query, Answer]) -> list[Bins]:
    """Re-estimates each column's histogram by least squares, from itself and the margins of the two-way tables."""
    normal = [np.diag(1 / bins.variance) for bins in columns]
    target = [bins.mass / bins.variance for bins in columns]
    for (level, one, other), answer in answers.items():
        table = answer.table.reshape(columns[one].groups[level].max() + 1, -1)
        for at, own in ((one, table), (other, table.T)):
            groups, precision = columns[at].groups[level], 1 / (answer.variance * own.shape[1])
            normal[at] += precision * np.equal.outer(groups, groups)
            target[at] += precision * own.sum(1)[groups]
    found = []
    for bins, matrix, vector in zip(columns, normal, target, strict=True):
        mass, used = np.zeros(len(bins)), np.flatnonzero(bins.mass)
        mass[used] = project(np.linalg.solve(matrix[used][:, used], vector[used]).astype(float), 1.0)
        found.append(replace(bins, mass=mass))
    return found


def _regression(columns: Sequence[Bins], answers: Mapping[Query, Answer], inputs: Tensor) -> Tensor:
    """Fits the softmax regression of the last column on those before it, and returns its weights.

    With a parameter in theta for each cell of each table, it minimises

        mean over the rows of logsumexp(logits) - theta . tables + theta . penalty theta / 2,

    whose gradient is the model's tables less the measured ones, plus the penalty's.
    """
    bins, rows = columns[-1], len(inputs)
    # The rows that have each input, by which the tables are summed as quickly as the logits are.
    members = (inputs.flatten().argsort(stable=True) // inputs.shape[1]).int()
    counts = inputs.flatten().bincount()
    offsets, masses = (counts.cumsum(0) - counts).int(), counts.numpy() / rows
    spread, measured, penalty = _design(columns, answers, masses)
    # Each parameter is scaled by its curvature, since rare cells have thousands of times less than common ones.
    expected = spread.T @ np.outer(masses, bins.mass).ravel()
    scale = (np.maximum(expected, measured) + penalty.diagonal() + 1 / rows) ** -0.5

    def weights(theta: Floats) -> Tensor:
        found = torch.from_numpy(spread @ theta).float().view(len(masses), len(bins))
        found[-1] += bins.logits
        return found

    def loss(scaled: Floats) -> tuple[float, Floats]:
        theta = scaled * scale
        logits = embedding_bag(inputs, weights(theta), mode="sum")
        top = logits.amax(1, keepdim=True)
        chances = logits.sub_(top).clamp_(min=-40).exp_()  # smaller ones would be subnormal, and slow
        totals = chances.sum(1, keepdim=True)
        tables = spread.T @ embedding_bag(members, chances.div_(totals), offsets, mode="sum").numpy().ravel() / rows
        pull = penalty @ theta
        value = float((totals.log() + top).double().mean()) - theta @ measured + theta @ pull / 2
        return value, (tables - measured + pull) * scale

    best = optimize.minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS})
    return weights(best.x * scale)


def _design(
    columns: Sequence[Bins], answers: Mapping[Query, Answer], drawn: Floats
) -> tuple[sparse.csr_array, Floats, sparse.csr_array]:
    """Returns the regression's design matrix, its measured tables, and its penalty matrix.

    The design matrix spreads each table's parameters over the weights of its bins. `drawn` is the share of the drawn
    rows in each of the earlier bins.
    """
    bins, starts = columns[-1], np.cumsum([0, *map(len, columns[:-1])])
    # The biases answer to the column's histogram, which is known far better than any pair.
    weights, cells, end = [starts[-1] * len(bins) + np.arange(len(bins))], [np.arange(len(bins))], len(bins)
    measured, ridges, neighbours = [bins.mass], [np.full(len(bins), LEAST_RIDGE)], [np.zeros((2, 0), np.int64)]
    usual = np.median([answer.variance for answer in answers.values()]) ** 0.5
    for (level, one, _), answer in answers.items():
        across, down = bins.groups[level], columns[one].groups[level]
        table = np.arange(end, end := end + len(answer.table)).reshape(down.max() + 1, -1)
        weights.append(starts[one] * len(bins) + np.arange(len(down) * len(across)))
        cells.append(table[down][:, across].ravel())
        margins = totals(down, columns[one].mass), totals(across, bins.mass)
        own = totals(down, drawn[starts[one] : starts[one + 1]])
        measured.append(_attainable(answer.table.reshape(table.shape), *margins, own).ravel())
        ridges.append(np.full(table.size, RIDGE * answer.variance / usual + LEAST_RIDGE))
        for along, side in ((table, columns[one]), (table.T, bins)):
            ordered = along[: (len(along) - side.has_gaps) * side.is_ordered]
            neighbours.append(np.stack([ordered[1:].ravel(), ordered[:-1].ravel()]))
    source, target, ridge = np.concatenate(weights), np.concatenate(cells), np.concatenate(ridges)
    spread = sparse.csr_array((np.ones(len(source)), (source, target)), ((starts[-1] + 1) * len(bins), end))
    one_side, other_side = np.concatenate(neighbours, 1)
    each = sparse.eye_array(end, format="csr")
    steps = each[one_side] - each[other_side]
    penalty = sparse.diags_array(ridge) + steps.T @ sparse.diags_array(SMOOTHING * ridge[one_side]) @ steps
    return spread, np.concatenate(measured), sparse.csr_array(penalty)


def _attainable(table: Floats, down: Floats, across: Floats, drawn: Floats) -> Floats:
    """Returns the nearest table with margins `down` and `across`, with its rows then weighted as they were drawn.

    No weights can change the margins, and the search would spend its steps in trying.
    """
    is_used = np.outer(down > 0, across > 0)
    table = table * is_used
    table += is_used * ((down - table.sum(1)) / (across > 0).sum())[:, None]
    table += is_used * (across - table.sum(0)) / (down > 0).sum()
    table *= (drawn / down.clip(1e-300))[:, None]
    return np.asarray(table + np.outer(drawn, across - table.sum(0)))
