"""Whether the synthetic rows lie closer to the training rows than real rows that the generator never saw."""

import math

import numpy as np
import pandas as pd

from tabir_audit.findings import Figures, counted
from tabir_audit.rates import FALSE_ALARMS, LEAST_EPSILON, share_interval
from tabir_audit.samples import Floats, S
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.files import Files
from tabir_audit.synthetic.geometry import nearest
from tabir_audit.synthetic.tables import Table, Tables
from tabir_core.data.schema import category_key
from tabir_core.errors import InputError
from tabir_ingest.parse_values import GAPS

MOST_MEASURED, MOST_LISTED = 5_000, 1_000


def copies(files: Files[S], tests: int) -> Figures:
    """Over all rows. Where rows have few values, some match by chance, and then the holdout's do too."""
    synthetic, train, holdout = files.synthetic, files.train, files.holdout
    copied = train.names[train.found_in(synthetic)]
    return {
        "synthetic_rows": int(synthetic.found_in(train).sum()),
        **against_chance(files, len(copied), int(holdout.found_in(synthetic).sum()), tests),
        "first_train_rows": sorted(copied.tolist())[:MOST_LISTED],
    }


def echoes(tables: Tables, tests: int) -> dict[str, Figures]:
    """For each column of ids or free text, the real rows whose value the synthetic table holds."""
    found = {}
    for name in tables.texts:
        made, train = _keys(tables.synthetic, name), _keys(tables.train, name)
        repeated, are_row_numbers = int(train.isin(made).sum()), _count_up(made) or _count_up(train)
        if name in tables.holdout.cells:
            by_chance = int(_keys(tables.holdout, name).isin(made).sum())
            found[name] = against_chance(tables, repeated, by_chance, tests) | {"row_numbers": are_row_numbers}
        elif repeated and not are_row_numbers:
            raise InputError(
                f"{tables.synthetic.path} repeats the {name!r} of {counted(repeated, 'training row')}, and "
                f"{tables.holdout.path} lacks that column, so chance cannot be ruled out. Add it there."
            )
    return found


def _keys(table: Table, name: str) -> "pd.Series[str]":
    keys = table.cells[name].map(category_key)
    return keys[~keys.isin(GAPS)]


def _count_up(keys: "pd.Series[str]") -> bool:
    """Whether they run as 1, 2, 3 or P01, P02, P03 do. Two tables that are numbered alike share those innocently."""
    parts = keys.drop_duplicates().str.extract(r"^(\D*)([0-9]{1,15})$")
    is_numbered = parts[0].nunique() == 1 and parts[1].notna().all()
    return bool(is_numbered and np.ptp(parts[1].astype(int)) < 1.05 * len(parts))


def against_chance(files: Files[S], train: int, holdout: int, tests: int) -> Figures:
    # If a member is at most e^epsilon times as likely to be matched, members get at most this share of the matches.
    most = 1 / (1 + len(files.holdout) / len(files.train) / math.exp(LEAST_EPSILON))
    least = share_interval(train, train + holdout, 2 * FALSE_ALARMS / tests)[0] if train else 0
    return {"train_rows": train, "holdout_rows": holdout, "beyond_chance": least > most}


def worth_a_look(found: Figures) -> bool:
    """Too few copies to rule chance out are still named, if chance has matched nothing in the holdout."""
    return bool(found["beyond_chance"] or (found["train_rows"] and not found["holdout_rows"]))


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
