"""Charts, as images to embed in a page."""

import base64
import io
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

INK, MUTED = "#1f5f8b", "#667085"


def curve(by_round: Mapping[int, float], cap: float | None = None) -> str:
    """A data URI."""
    figure = Figure(figsize=(4.2, 2.7), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        list(by_round), list(by_round.values()), color=INK, marker="o" if len(by_round) < 30 else "", markersize=3
    )
    if cap is not None:
        axes.axhline(cap, color=MUTED, linestyle="--", linewidth=1, label="the job's cap")
        axes.legend(loc="lower right", frameon=False, labelcolor=MUTED)
    axes.set_xlabel("round", color=MUTED)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.tick_params(colors=MUTED)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
