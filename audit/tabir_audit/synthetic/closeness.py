"""Whether the synthetic rows lie closer to the training rows than real rows that the generator never saw."""

import math

import numpy as np

from tabir_audit.findings import Figures
from tabir_audit.rates import FALSE_ALARMS, LEAST_EPSILON, share_interval
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.geometry import Floats, nearest
from tabir_audit.synthetic.tables import Tables

MOST_MEASURED, MOST_LISTED = 5_000, 1_000


def copies(tables: Tables, tests: int) -> Figures:
    """Over all rows. Where rows have few values, some match by chance, and then the holdout's do too."""
    synthetic, train, holdout = tables.synthetic, tables.train, tables.holdout
    copied, by_chance = train.cells.index[train.found_in(synthetic)], int(holdout.found_in(synthetic).sum())
    # If a member is at most e^epsilon times as likely to be matched, members get at most this share of the matches.
    most = 1 / (1 + len(holdout) / len(train) / math.exp(LEAST_EPSILON))
    least = share_interval(len(copied), len(copied) + by_chance, 2 * FALSE_ALARMS / tests)[0] if len(copied) else 0
    return {
        "synthetic_rows": int(synthetic.found_in(train).sum()),
        "train_rows": len(copied),
        "holdout_rows": by_chance,
        "beyond_chance": least > most,
        "first_train_rows": sorted(copied.tolist())[:MOST_LISTED],
    }


def distances(tables: Tables) -> dict[str, Floats]:
    """From synthetic rows, and from the holdout's, to the closest training row."""
    encode = Encoding(tables.train.values, tables.train.values, tables.is_category)
    train = encode(tables.train.values)
    return {
        name: nearest(encode(table.values[:MOST_MEASURED]), train, 1).distances[:, 0].round(6)
        for name, table in (("synthetic", tables.synthetic), ("holdout", tables.holdout))
    }


def summarise(found: dict[str, Floats]) -> Figures:
    return {
        name: {"median": float(np.median(each)), "fifth_percentile": float(np.quantile(each, 0.05))}
        for name, each in found.items()
    }
