"""Fashion-MNIST, from the folder that FASHION_MNIST names, or else from Debian's dataset-fashion-mnist."""

import gzip
import os
import runpy
from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import TensorDataset

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion"
TRAIN = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"), "train-images-idx3-ubyte.gz")
DATA = {"loader": f"{EXAMPLE}/data.py:load", "shape": [1, 28, 28], "classes": 10, "range": [-1, 3]}

# The cross-device simulation.
SITES, COHORT, ROUNDS, BATCH, RATE = 1000, 50, 20, 20, 0.05


cnn = runpy.run_path(f"{EXAMPLE}/model.py")["build"]


def partition(site: int) -> tuple[Tensor, ...]:
    rows = len(images()) // SITES
    return images()[site * rows : (site + 1) * rows]


@cache
def images() -> TensorDataset:
    return runpy.run_path(f"{EXAMPLE}/data.py")["load"](TRAIN)


def as_published(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and labels of `train` or `t10k`."""
    x, y = (
        gzip.decompress(TRAIN.with_name(f"{part}-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(x, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(y, np.uint8, offset=8)
