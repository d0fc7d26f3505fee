"""A run's charts, as images to embed in a page."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from tabir_server.checkpoints import RoundRecord
from tabir_web.pages.charts import COLOURS, INK, MUTED, embedded, new_axes

MOST_ROWS = 24


def curves(
    lines: Mapping[str, Mapping[int, float]], levels: Mapping[str, float] | None = None, *, from_zero: bool = False
) -> str:
    """Each line is by round. A level is a dashed line across."""
    axes, drawn = new_axes(4.6, 3.1), dict[str, Any]()
    for (name, line), colour in zip(lines.items(), cycle(COLOURS), strict=False):
        if line:
            (drawn[name],) = axes.plot(
                [*line], [*line.values()], color=colour, marker="o" * (len(line) < 30), markersize=3
            )
    for (name, level), style in zip((levels or {}).items(), cycle(["--", ":"]), strict=False):
        drawn[name] = axes.axhline(level, color=MUTED, linestyle=style, linewidth=1.2)
    if len(drawn) > 1 or len(lines) > 1:
        legend = axes.legend(
            drawn.values(), map(_short, drawn), fontsize=8, framealpha=0.8, edgecolor="none", ncols=1 + (len(drawn) > 5)
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    if from_zero:
        axes.set_ylim(bottom=0)
    return _by_round(axes)


def attendance(sites: Sequence[str], records: Sequence[RoundRecord]) -> str:
    if len(sites) > MOST_ROWS:
        return curves({"": {record.round: len(record.sites) for record in records}}, from_zero=True)
    axes, rounds = new_axes(4.6, 3.1), [record.round for record in records]
    counted = [[site in record.sites for record in records] for site in sites]
    extent = (rounds[0] - 0.5, rounds[-1] + 0.5, len(sites) - 0.5, -0.5)
    axes.imshow(
        counted,
        cmap=ListedColormap(["white", INK]),
        vmin=0,
        vmax=1,
        aspect="auto",
        extent=extent,
        interpolation="nearest",
    )
    axes.hlines(np.arange(len(sites) - 1) + 0.5, *extent[:2], color="white", linewidth=3)
    axes.set_yticks(range(len(sites)), map(_short, sites), parse_math=False, fontsize=8)
    axes.grid(False)
    return _by_round(axes)


def histogram(bins: Sequence[Mapping[str, Any]]) -> str:
    """The largest, where there are many, with their error bars."""
    largest = sorted(range(len(bins)), key=lambda at: -bins[at]["value"])[:MOST_ROWS]
    shown = [bins[at] for at in sorted(largest)]
    axes, values = new_axes(4.6, 0.7 + 0.17 * max(4, len(shown))), [own["value"] for own in shown]
    margins = [[own["value"] - own["low"] for own in shown], [own["high"] - own["value"] for own in shown]]
    axes.barh(
        range(len(shown)), values, xerr=margins, color=INK, alpha=0.8, error_kw={"ecolor": "black", "linewidth": 0.8}
    )
    axes.set_yticks(range(len(shown)), [_short(own["label"]) for own in shown], parse_math=False, fontsize=8)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.grid(False, axis="y")
    return embedded(axes)


def _by_round(axes: Axes) -> str:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10], min_n_ticks=1))
    return embedded(axes)


def _short(text: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return printable if len(printable) <= 28 else f"{printable[:13]}…{printable[-14:]}"
