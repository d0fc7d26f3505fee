"""Prepares the report's charts of the tables. Those with a user's words are drawn in HTML, so that they stay text."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from tabir_audit.findings import Figures
from tabir_audit.samples import Floats, Positions
from tabir_audit.synthetic.tables import Tables
from tabir_core.data.schema import Column
from tabir_web.pages.charts import COLOURS, embedded, new_axes

MOST_BARS, MOST_MAPPED = 8, 20


def histograms(tables: Tables) -> dict[str, list[tuple[str, float, float]]]:
    """Returns each column's bars: a caption, the share of training rows, and the share of synthetic rows."""
    drawn = {}
    for at, (name, column) in enumerate(tables.schema.columns.items()):
        real, synthetic = tables.train.values[:, at], tables.synthetic.values[:, at]
        binning = _by_category if column.type == "category" else _by_range
        captions, bars = binning(column, real, synthetic)
        shares = [
            np.bincount(np.where(np.isnan(values), len(captions), bar), minlength=len(captions) + 1) / len(values)
            for values, bar in zip((real, synthetic), bars, strict=True)
        ]
        drawn[name] = [bar for bar in zip([*captions, "(missing)"], *shares, strict=True) if bar[1] or bar[2]]
    return drawn


def _by_category(column: Column, real: Floats, synthetic: Floats) -> tuple[list[str], list[Positions]]:
    shares = pd.concat([pd.Series(values).value_counts(normalize=True) for values in (real, synthetic)])
    shown = shares.groupby(level=0).max().nlargest(MOST_BARS).index
    bars = [shown.get_indexer(pd.Index(values)) % (len(shown) + 1) for values in (real, synthetic)]
    return [*(column.categories[int(code)] for code in shown), "(others)"], bars


def _by_range(column: Column, real: Floats, synthetic: Floats) -> tuple[list[str], list[Positions]]:
    present = real[~np.isnan(real)]
    low, high = np.quantile(present, [0.01, 0.99]) if len(present) else (0, 0)
    if column.type == "datetime":
        step = 86_400 if high - low > 86_400 * MOST_BARS else 1
        edges = np.unique(np.linspace(low, high, MOST_BARS)[1:-1] // step * step)
        texts = np.datetime_as_string(edges.astype("int64").astype("datetime64[s]"), "auto").tolist()
    else:
        ticks = np.array(MaxNLocator(MOST_BARS, integer=column.type == "integer").tick_values(low, high))
        edges = ticks[(ticks > low) & (ticks <= high)] if high > low else np.array([low])
        texts = [f"{edge + 0:,.12g}" for edge in edges]
    captions = [f"{'before' if column.type == 'datetime' else 'under'} {texts[0]}", *(f"from {text}" for text in texts)]
    return captions, [np.searchsorted(edges, values, "right") for values in (real, synthetic)]


def differences(names: list[str], pairs: list[Figures]) -> dict[str, dict[str, float | None]]:
    """Maps how far each association is from the real one, among the columns of the worst `pairs`, which come first."""
    worst = list(dict.fromkeys(name for pair in pairs for name in pair["columns"]))[:MOST_MAPPED]
    shown = [name for name in names if name in worst]
    change = {frozenset(pair["columns"]): abs(pair["synthetic"] - pair["train"]) for pair in pairs}
    return {one: {other: change.get(frozenset((one, other))) for other in shown} for one in shown}


def closeness(distances: dict[str, Floats], noun: str) -> str:
    """Draws the cumulative distribution of the distances to the closest training record."""
    axes = new_axes(5.6, 3)
    shares = np.linspace(0, 1, 401)
    for name, caption, colour in (("holdout", f"real holdout {noun}s", 0), ("synthetic", f"synthetic {noun}s", 1)):
        steps = np.quantile(distances[name], shares)
        axes.plot([0, *steps], [0, *shares], label=caption, color=COLOURS[colour])
    widest = max(np.quantile(each, 0.95) for each in distances.values()) or 1
    axes.set(xlabel=f"distance to the closest training {noun}", ylabel=f"{noun}s at least this close")
    axes.set(xlim=(-0.02 * widest, widest), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    return embedded(axes)
