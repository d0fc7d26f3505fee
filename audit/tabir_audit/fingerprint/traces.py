"""Where a generator leaves marks: an image's noise (Marra et al., 2019) and its spectrum (Frank et al., 2020)."""

import numpy as np
from scipy import fft, ndimage

from tabir_audit.images import Pixels
from tabir_audit.samples import Singles

# The marks repeat as a generator's layers do, so a large image is measured on a few tiles, which are averaged.
TILE, MOST_TILES = 32, 2


def middle(pixels: Pixels) -> Pixels:
    """The part that is measured. It is cut out, since scaling would wipe the marks."""
    sides = [min(side, TILE * min(MOST_TILES, max(1, side // TILE))) for side in pixels.shape[2:]]
    top, left = ((whole - side) // 2 for whole, side in zip(pixels.shape[2:], sides, strict=True))
    return pixels[:, :, top : top + sides[0], left : left + sides[1]]


def noise(pixels: Pixels) -> Singles:
    """What smoothing would take away, in grey levels."""
    return np.asarray(_tiles(_residual(pixels)).mean(0))


def spectrum(pixels: Pixels) -> Singles:
    """The log of each wave's strength."""
    return np.asarray(np.log1p(np.abs(fft.fft2(_tiles(pixels.astype(np.float32)), norm="ortho"))).mean(0))


def traces(pixels: Pixels) -> Singles:
    """A row of numbers for each image."""
    return np.concatenate([_traces(part) for part in np.array_split(pixels, 1 + len(pixels) // 200)])


def _traces(pixels: Pixels) -> Singles:
    residual, waves = _tiles(_residual(pixels)), spectrum(pixels)
    # Signed logs, so that the faint noise of flat areas counts beside that of edges.
    strength = np.log1p(np.abs(residual))
    parts = [(np.sign(residual) * strength).mean(0), strength.mean(0), waves[..., : waves.shape[-1] // 2 + 1]]
    return np.hstack([part.reshape(len(pixels), -1) for part in parts])


def _residual(pixels: Pixels) -> Singles:
    return np.asarray(pixels - ndimage.uniform_filter(pixels.astype(np.float32), (1, 1, 3, 3)))


def _tiles(images: Singles) -> Singles:
    """Along a new first axis."""
    down, across = (max(1, side // TILE) for side in images.shape[2:])
    return np.stack([tile for row in np.split(images, down, 2) for tile in np.split(row, across, 3)])
