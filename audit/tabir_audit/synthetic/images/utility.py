"""Measures utility: trains a small CNN on synthetic images and on real ones, and tests both on real ones."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tabir_audit.findings import Figures
from tabir_audit.images import Images
from tabir_audit.rates import share
from tabir_audit.synthetic.files import Files
from tabir_audit.synthetic.images.likeness import small
from tabir_core.seeds import seeded_torch

MOST_STEPS, MOST_EPOCHS, BATCH, MOST_TESTED = 1_000, 20, 64, 10_000


def utility(files: Files[Images]) -> Figures | None:
    """Returns the accuracy of each network and of guessing, or None unless all three files have classes."""
    synthetic, real, test = files.synthetic, files.train, files.holdout.head(MOST_TESTED)
    if synthetic.labels is None or real.labels is None or test.labels is None or len(set(real.labels)) < 2:
        return None
    classes, counts = np.unique(real.labels, return_counts=True)
    guesses = {
        "synthetic": _fit_and_predict(synthetic.head(MOST_STEPS * BATCH), test),
        "real": _fit_and_predict(real.head(MOST_STEPS * BATCH), test),
        "guessing": classes[counts.argmax()],
    }
    return {who: {"accuracy": share(each == test.labels)} for who, each in guesses.items()}


def _fit_and_predict(train: Images, test: Images) -> NDArray[np.str_]:
    assert train.labels is not None
    classes, codes = np.unique(train.labels, return_inverse=True)
    x, y = small(train.values), torch.from_numpy(codes)
    steps = min(MOST_STEPS, MOST_EPOCHS * len(codes) // BATCH)
    with seeded_torch(0):
        model = _network(x[:1], len(classes))
        optimiser = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
        for batch in torch.randint(len(x), (steps, BATCH)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch] - 0.5), y[batch]).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        guesses = torch.cat([model(part - 0.5).argmax(1) for part in small(test.values).split(500)])
    return np.asarray(classes[guesses.numpy()])


def _network(example: Tensor, classes: int) -> nn.Module:
    body = nn.Sequential(
        nn.Conv2d(example.shape[1], 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()
    )
    return nn.Sequential(body, nn.Linear(body(example).shape[1], 64), nn.ReLU(), nn.Linear(64, classes))
