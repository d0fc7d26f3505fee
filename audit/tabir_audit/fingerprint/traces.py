"""Extracts a generator's marks from an image's noise (Marra et al., 2019) and spectrum (Frank et al., 2020)."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from tabir_audit.images import Pixels
from tabir_audit.samples import Singles

# The marks repeat as a generator's layers do, so a large image is measured on a few tiles, which are averaged.
TILE, MOST_TILES = 32, 2
# Edges between levels of noise. A residual is a multiple of 1/9, so none lies on an edge.
LEVELS = np.array([-32, -16, -8, -3, -1, 0, 0, 1, 3, 8, 16, 32]) + np.repeat([-0.05, 0.05], 6)


def middle(pixels: Pixels) -> Pixels:
    """Crops the images to the central part that is measured. Scaling them would wipe the marks."""
    sides = [min(side, TILE * min(MOST_TILES, max(1, side // TILE))) for side in pixels.shape[2:]]
    top, left = ((whole - side) // 2 for whole, side in zip(pixels.shape[2:], sides, strict=True))
    return pixels[:, :, top : top + sides[0], left : left + sides[1]]


def noise(pixels: Pixels) -> Singles:
    """Returns the noise residual, which is what smoothing would take away, in grey levels."""
    return np.asarray(_tiles(_residual(pixels)).mean(0))


def spectrum(pixels: Pixels) -> Singles:
    """Returns the log magnitude of each image's Fourier transform."""
    return np.asarray(np.log1p(np.abs(fft.fft2(_tiles(pixels.astype(np.float32)), norm="ortho"))).mean(0))


@dataclass(frozen=True)
class Traces:
    """The features of a batch of images, with one row for each.

    Attributes:
        marks: The noise, its strength, the spectrum, and which levels of noise lie side by side.
        grain: The noise alone, without colour.
    """

    marks: Singles
    grain: Singles

    def __len__(self) -> int:
        return len(self.marks)

    def __getitem__(self, rows: slice) -> "Traces":
        return Traces(self.marks[rows], self.grain[rows])


def traces(pixels: Pixels) -> Traces:
    """Extracts the features of a batch of images."""
    parts = map(_traces, np.array_split(pixels, 1 + len(pixels) // 200))
    return Traces(*map(np.concatenate, zip(*parts, strict=True)))


def _traces(pixels: Pixels) -> tuple[Singles, Singles]:
    residual, waves = _tiles(_residual(pixels)), spectrum(pixels)
    # Logs, so that the faint noise of flat areas counts beside that of edges.
    strength = np.log1p(np.abs(residual))
    signed = (np.sign(residual) * strength).mean(0)
    parts = [signed, strength.mean(0), waves[..., : waves.shape[-1] // 2 + 1], _cooccurrences(residual)]
    return np.hstack([part.reshape(len(pixels), -1) for part in parts]), signed.mean(1).reshape(len(pixels), -1)


def _cooccurrences(tiles: Singles) -> Singles:
    """Counts pairs of neighbouring noise levels, wherever they lie. These carry over to generators never seen."""
    levels = np.digitize(tiles, LEVELS).swapaxes(0, 1)
    kinds = len(LEVELS) + 1
    across, down = levels[..., 1:] * kinds + levels[..., :-1], levels[..., 1:, :] * kinds + levels[..., :-1, :]
    images = zip(across, down, strict=True)
    counts = [[np.bincount(pairs.ravel(), minlength=kinds**2) for pairs in image] for image in images]
    return np.asarray(np.sqrt(counts, dtype=np.float32))


def _residual(pixels: Pixels) -> Singles:
    return np.asarray(pixels - ndimage.uniform_filter(pixels.astype(np.float32), (1, 1, 3, 3)))


def _tiles(images: Singles) -> Singles:
    """Cuts the images into tiles, which are stacked along a new first axis."""
    down, across = (max(1, side // TILE) for side in images.shape[2:])
    return np.stack([tile for row in np.split(images, down, 2) for tile in np.split(row, across, 3)])
