"""The demo's job and data: scikit-learn's copy of the UCI handwritten digits, dealt among five sites."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from tabir_core.storage import replacing, write_file

SITES = 5
JOB = f"""\
[data]
shape = [8, 8]
classes = 10
range = [0, 1]

[federation]
sites = {SITES}

[privacy]
epsilon = 3.0
"""


@dataclass(frozen=True)
class DemoFiles:
    job: Path
    sites: list[Path]
    test: Path


def write_demo(folder: Path) -> DemoFiles:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    held_out, training = np.split(order, [len(order) // 5])
    files = DemoFiles(folder / "job.toml", [folder / f"site-{i}.npz" for i in range(SITES)], folder / "test.npz")
    write_file(files.job, JOB)
    for path, rows in zip([files.test, *files.sites], [held_out, *np.array_split(training, SITES)], strict=True):
        with replacing(path) as partial:
            np.savez(partial, x=digits.images[rows].astype(np.float32) / 16, y=digits.target[rows])
    return files


def new_folder(parent: Path) -> Path:
    names = (parent / ("demo" if number == 1 else f"demo-{number}") for number in count(1))
    return next(path for path in names if not path.exists())
