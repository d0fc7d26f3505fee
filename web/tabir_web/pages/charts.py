"""The look that all charts share, and their form on a page."""

import base64
import io
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, ALARM = "#1f5f8b", "#667085", "#b42318"
# Told apart with any kind of colour vision (Okabe and Ito).
COLOURS = (INK, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")


def new_axes(width: float = 4.2, height: float = 2.7) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.tick_params(colors=MUTED, which="both")
    axes.xaxis.label.set_color(MUTED)
    axes.yaxis.label.set_color(MUTED)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    return axes


def embedded(axes: Axes) -> str:
    figure, image = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    # Text stays text, so that the browser's fonts can show a name in any script.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return data_uri(image.getvalue(), "svg+xml")


def data_uri(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
