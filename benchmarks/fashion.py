"""Fashion-MNIST, from the folder that FASHION_MNIST names, or else from Debian's dataset-fashion-mnist."""

import os
from functools import cache
from pathlib import Path

from torch import Tensor
from torch.utils.data import TensorDataset

from examples.fashion import data

TRAIN = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"), "train-images-idx3-ubyte.gz")
DATA = {"loader": f"{data.__file__}:load", "shape": [1, 28, 28], "classes": 10, "range": [-1, 3]}

# The cross-device simulation.
SITES, COHORT, ROUNDS, BATCH, RATE = 1000, 50, 20, 20, 0.05


def share(site: int) -> tuple[Tensor, ...]:
    rows = len(_images()) // SITES
    return _images()[site * rows : (site + 1) * rows]


@cache
def _images() -> TensorDataset:
    return data.load(TRAIN)
