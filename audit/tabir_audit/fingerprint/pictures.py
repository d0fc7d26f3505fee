"""Draws fingerprints: how a generator's images differ from real ones, on average."""

import io
from collections.abc import Callable, Mapping

import numpy as np
from matplotlib import colormaps

from tabir_audit.fingerprint.alterations import as_image
from tabir_audit.fingerprint.traces import noise, spectrum
from tabir_audit.images import Pixels
from tabir_audit.samples import Singles
from tabir_web.pages.charts import data_uri

SAMPLES = 3


def fingerprints(sources: Mapping[str, Pixels]) -> dict[str, dict[str, str]]:
    """Draws each source's samples, noise and spectrum. The first is real, and its halves show what chance does."""
    noises = _differences(noise, *sources.values())
    spectra = _differences(lambda pixels: np.fft.fftshift(spectrum(pixels), (2, 3)), *sources.values())
    return {
        name: {"samples": png(np.concatenate(pixels[:SAMPLES], 2)), "noise": grain, "spectrum": waves}
        for (name, pixels), grain, waves in zip(sources.items(), noises, spectra, strict=True)
    }


def _differences(measure: Callable[[Pixels], Singles], real: Pixels, *generated: Pixels) -> list[str]:
    """Draws each source's mean difference from the real images, on one scale where none is white and chance is pale."""
    one, other, *means = (measure(pixels).mean((0, 1)) for pixels in (real[::2], real[1::2], *generated))
    maps = np.array([(one - other) / 2**0.5, *(mean - (one + other) / 2 for mean in means)])
    strongest = max(np.quantile(np.abs(maps), 0.995), 2 * np.abs(maps[0]).max(), 1e-6)
    colours = colormaps["RdBu_r"](0.5 + maps / strongest / 2, bytes=True)
    return [png(each[..., :3].transpose(2, 0, 1)) for each in colours]


def png(planes: Pixels) -> str:
    """Encodes one image as a PNG data URI."""
    as_image(planes).save(file := io.BytesIO(), "PNG")
    return data_uri(file.getvalue(), "png")
