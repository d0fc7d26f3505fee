"""Measures how alike images are, in a way that noise, a shift or a mirror does not fool, with no trained network."""

import numpy as np
import torch
from scipy import ndimage
from sklearn.decomposition import PCA
from torch import Tensor
from torch.nn import functional

from tabir_audit.images import Pixels
from tabir_audit.samples import Floats, Singles
from tabir_audit.synthetic.geometry import Neighbours, blocks, nearest

LONGEST_SIDE = 32
# Principal components of the layout and of the spectrum; a search uses more of the latter.
COMPONENTS, SEARCHED = 24, 64
# An image is compared closely with so many of its neighbours by layout, and as many by spectrum.
CANDIDATES = 8
# The furthest shift that is undone, as a share of the side.
REACH = 1 / 8
BLOCK = 1 << 19


def small(pixels: Pixels) -> Tensor:
    """Scales pixels to run from 0 to 1, and shrinks images to at most `LONGEST_SIDE`."""
    scale = min(1, LONGEST_SIDE / max(pixels.shape[2:]))
    size = [max(4, round(side * scale)) for side in pixels.shape[2:]]
    parts = (torch.from_numpy(pixels[block]) / 255 for block in blocks(len(pixels), pixels[0].size, BLOCK))
    return torch.cat([functional.interpolate(part, size, mode="bilinear", antialias=True) for part in parts])


class Likeness:
    """Describes an image by its layout, and by its spectrum, which a shift or a mirror leaves nearly as it is."""

    def __init__(self, reference: Pixels) -> None:
        with np.errstate(invalid="ignore"):  # images that are all the same have no variance to share out
            self._pcas = [
                PCA(min(SEARCHED, len(part) - 1, part.shape[1]), random_state=0).fit(part)
                for part in _descriptions(_blurred(reference))
            ]

    def __call__(self, pixels: Pixels) -> Floats:
        """Embeds images as points, with a variance of about 1 a coordinate."""
        parts = zip(self._components(_blurred(pixels)), self._pcas, strict=True)
        scaled = [part[:, :COMPONENTS] / _deviation(pca.explained_variance_[:COMPONENTS].mean()) for part, pca in parts]
        return np.hstack(scaled, dtype=np.float64)

    def closest(self, pixels: Pixels, among: Pixels) -> Neighbours:
        """Finds a few neighbours for each image. A distance is the root mean square at the best shift, from 0 to 1."""
        images, others = _blurred(pixels), _blurred(among)
        parts = zip(self._searched(images), self._searched(others), strict=True)
        positions = np.sort(np.hstack([nearest(*part, CANDIDATES).positions for part in parts]))
        pairs = zip(images.split(16), torch.from_numpy(positions).split(16), strict=True)
        distances = np.concatenate([_aligned(some, others[candidates]) for some, candidates in pairs])
        distances[:, 1:][np.diff(positions) == 0] = np.inf  # found by both layout and spectrum
        order = np.argsort(distances, kind="stable")[:, : min(CANDIDATES, len(among))]
        return Neighbours(np.take_along_axis(distances, order, 1), np.take_along_axis(positions, order, 1))

    def _components(self, images: Tensor) -> list[Singles]:
        parts = [list(map(PCA.transform, self._pcas, _descriptions(block))) for block in images.split(1000)]
        return [np.concatenate(part) for part in zip(*parts, strict=True)]

    def _searched(self, images: Tensor) -> tuple[Singles, Singles]:
        layout, spectrum = self._components(images)
        # A shift disturbs the strongest waves most, so all are given the same weight.
        return layout[:, :COMPONENTS], spectrum / _deviation(self._pcas[1].explained_variance_)


def _deviation(variance: Singles) -> Singles:
    return np.asarray(np.sqrt(variance + 1e-6))


def _blurred(pixels: Pixels) -> Tensor:
    """Shrinks the images and blurs them slightly, which takes out most noise."""
    images = small(pixels)
    ndimage.gaussian_filter(images.numpy(), (0, 0, 0.8, 0.8), output=images.numpy())
    return images


def _descriptions(images: Tensor) -> tuple[Singles, Singles]:
    """Returns each image's layout, which is its windowed pixels, and its mirror-symmetric spectrum.

    The window fades the edges, where a shift brings in something else.
    """
    window = torch.outer(*(torch.hann_window(side + 2, periodic=False)[1:-1].sqrt() for side in images.shape[2:]))
    waves = torch.fft.rfft2((images - images.mean((2, 3), keepdim=True)) * window).abs()
    return (images * window).flatten(1).numpy(), (waves + waves.flip(2).roll(1, 2)).flatten(1).numpy()


def _aligned(images: Tensor, candidates: Tensor) -> Floats:
    """Slides each candidate's middle, and its mirror image, over the image, and measures the best fit."""
    top, left = (int(side * REACH) for side in images.shape[2:])
    middles = candidates[..., top : images.shape[2] - top, left : images.shape[3] - left]
    middles = torch.stack([middles, middles.flip(-1)], 2)
    windows = images.unfold(2, middles.shape[-2], 1).unfold(3, middles.shape[-1], 1).movedim(1, 3).flatten(1, 2)
    apart = torch.cdist(middles.flatten(3).flatten(1, 2), windows.flatten(2))
    best = apart.view(*candidates.shape[:2], -1).argmin(2)
    image, candidate = torch.arange(len(images))[:, None], torch.arange(candidates.shape[1])
    middle, window = middles[image, candidate, best // windows.shape[1]], windows[image, best % windows.shape[1]]
    rest = (middle - window).flatten(2)
    # To first order, a shift by a fraction of a pixel adds that fraction of the slope.
    for slope in (each.flatten(2) for each in torch.gradient((middle + window) / 2, dim=(3, 4))):
        fraction = (rest * slope).sum(2, keepdim=True) / slope.square().sum(2, keepdim=True).clamp(min=1e-12)
        rest -= fraction.clamp(-0.6, 0.6) * slope
    return rest.square().mean(2).sqrt().double().numpy()
