"""A run's charts, as images to embed in a page."""

from collections.abc import Mapping

from matplotlib.ticker import MaxNLocator

from tabir_core.pages.charts import INK, MUTED, embedded, new_axes


def curve(by_round: Mapping[int, float], cap: float | None = None) -> str:
    axes = new_axes()
    axes.plot(
        list(by_round), list(by_round.values()), color=INK, marker="o" if len(by_round) < 30 else "", markersize=3
    )
    if cap is not None:
        axes.axhline(cap, color=MUTED, linestyle="--", linewidth=1, label="the job's cap")
        axes.legend(loc="lower right", frameon=False, labelcolor=MUTED)
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10], min_n_ticks=1))
    return embedded(axes)
