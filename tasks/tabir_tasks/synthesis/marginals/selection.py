"""Gives the next budget to the pairs of columns on which the model was most wrong, as finely as their share allows."""

from collections.abc import Sequence

import numpy as np

from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.marginals.chain import Bins
from tabir_tasks.synthesis.marginals.queries import Answer, Ints, Query

# A table is measured as finely as keeps its noise, added up over the cells, within this share of the rows.
NOISE = 0.4
# A pair that would get less than this much of an even share is left out.
LEAST_SHARE = 0.2


def misfit(query: Query, answer: Answer, columns: Sequence[Bins], drawn: Ints) -> float:
    """Returns how far the model's rows are from an answer that it has not yet seen, beyond what the noise explains.

    `drawn` holds each column's bins. A large table needs more budget for the same error, so its size counts too.
    """
    down, across = (columns[at].groups[query.level] for at in (query.one, query.other))
    cells = down[drawn[query.one]] * (across.max() + 1) + across[drawn[query.other]]
    predicted = np.bincount(cells, minlength=len(answer.table)) / len(cells)
    excess = ((answer.table - predicted) ** 2 - answer.variance).sum()
    return float(np.sqrt(max(excess, 0)) * len(predicted) ** 0.25)


def choose(needs: Floats, columns: Sequence[Bins], deviation: float) -> dict[Query, float]:
    """Chooses the pairs to measure and their levels, and returns each query's share of the budget.

    `needs` has a cell for each pair. The whole budget would leave noise of `deviation` on a single table.
    """
    one, other = np.triu_indices(len(columns), 1)
    shares = needs[one, other] + 1e-12
    shares[shares < LEAST_SHARE * shares.mean()] = 0
    shares /= shares.sum()
    sizes = np.array([bins.groups.max(1) + 1 for bins in columns])
    cells = sizes[one] * sizes[other]
    # Never so coarse that a column is a single group, of which a table says nothing.
    too_coarse = np.minimum(sizes[one], sizes[other]) < 2
    levels = np.maximum((cells * deviation <= NOISE * np.sqrt(shares)[:, None]).sum(1) - 1, too_coarse[:, :-1].sum(1))
    return {Query(int(levels[at]), int(one[at]), int(other[at])): float(shares[at]) for at in np.flatnonzero(shares)}
