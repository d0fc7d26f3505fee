"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as it is published.

Give the path of an images file, with its labels file beside it.
"""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

# The published mean and deviation of the pixels. Computing them from a site's records would be a release.
MEAN, DEVIATION = 0.286, 0.353


def load(images: Path) -> TensorDataset:
    labels = images.with_name(images.name.replace("images-idx3", "labels-idx1"))
    x = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
    y = np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)
    return TensorDataset((torch.tensor(x).view(-1, 1, 28, 28) / 255 - MEAN) / DEVIATION, torch.tensor(y).long())
