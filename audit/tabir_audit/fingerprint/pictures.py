"""Fingerprints as pictures: how a generator's images differ from real ones, on average."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps

from tabir_audit.fingerprint.alterations import as_image
from tabir_audit.fingerprint.traces import noise, spectrum
from tabir_audit.images import Pixels
from tabir_audit.samples import Singles
from tabir_core.pages.charts import data_uri

SAMPLES = 3


def fingerprints(sources: Mapping[str, Pixels]) -> dict[str, dict[str, str]]:
    """For each source: samples, noise and spectrum. The first is real, and its two halves show what chance does."""
    real, *generated = sources.values()
    pairs = [(real[::2], real[1::2]), *((pixels[::2], real[1::2]) for pixels in generated)]
    noises = [noise(one).mean((0, 1)) - noise(other).mean((0, 1)) for one, other in pairs]
    spectra = [np.fft.fftshift(spectrum(one).mean((0, 1)) - spectrum(other).mean((0, 1))) for one, other in pairs]
    return {
        name: {"samples": png(np.concatenate(pixels[:SAMPLES], 2)), "noise": grain, "spectrum": waves}
        for (name, pixels), grain, waves in zip(sources.items(), _coloured(noises), _coloured(spectra), strict=True)
    }


def _coloured(maps: list[Singles]) -> list[str]:
    """On one scale, with white for no difference."""
    strongest = float(np.quantile(np.abs(maps), 0.995)) or 1
    colours = colormaps["RdBu_r"](0.5 + np.array(maps) / strongest / 2, bytes=True)
    return [png(each[..., :3].transpose(2, 0, 1)) for each in colours]


def png(planes: Pixels) -> str:
    as_image(planes).save(file := io.BytesIO(), "PNG")
    return data_uri(file.getvalue(), "png")
