"""Alters images as sharing them does: by JPEG compression and by resizing."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from tabir_audit.images import Pixels

Alteration = Callable[[Image.Image], Image.Image]


def _compressed(quality: int, image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file, formats=["JPEG"])


def _shrunk(scale: float, image: Image.Image) -> Image.Image:
    smaller = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.BICUBIC)
    return smaller.resize(image.size, Image.Resampling.BICUBIC)


ALTERATIONS: dict[str, Alteration] = {
    "jpeg_90": partial(_compressed, 90),
    "jpeg_50": partial(_compressed, 50),
    "resized_75": partial(_shrunk, 0.75),
    "resized_50": partial(_shrunk, 0.5),
}


def altered(pixels: Pixels, alteration: Alteration) -> Pixels:
    """Applies an alteration to each image of a batch."""
    images = np.stack([np.asarray(alteration(as_image(planes))) for planes in pixels])
    return images.reshape(len(pixels), *pixels.shape[2:], -1).transpose(0, 3, 1, 2)


def as_image(planes: Pixels) -> Image.Image:
    """Converts one image from (channels, height, width) to a Pillow image."""
    return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
