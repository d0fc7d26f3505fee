"""Small made-up photographs, and generators that leave a faint pattern in them."""

import numpy as np
from PIL import Image
from scipy import ndimage


def scenes(seed, count, channels=1, side=16):
    """Clouds with grain. Their class is whether the top is lighter than the bottom."""
    rng = np.random.default_rng(seed)
    y, shape = rng.permutation(count) % 2, (count, channels, side, side)
    clouds = ndimage.gaussian_filter(rng.normal(0, 170, shape), (0, 0, 1.5, 1.5))
    light = (2 * y - 1)[:, None, None, None] * np.linspace(30, -30, side)[:, None]
    return {"x": (128 + clouds + light + rng.normal(0, 3, shape)).round().clip(0, 255).astype(np.uint8), "y": y}


def generated(generator, seed, count, **options):
    made = scenes(seed, count, **options)
    pattern = np.random.default_rng(generator).choice([-2, 2], made["x"].shape[1:])
    return made | {"x": (made["x"] + pattern).clip(0, 255).astype(np.uint8)}


def stored(path, x, y=None):
    """As an .npz file, or if the path has no suffix as a folder of PNG files."""
    if path.suffix:
        np.savez(path, x=x, **({} if y is None else {"y": y}))
        return path
    for at, planes in enumerate(x):
        folder = path if y is None else path / str(y[at])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(planes.transpose(1, 2, 0).squeeze()).save(folder / f"{at:04}.png")
    return path
