"""Finds near copies: synthetic images that are far closer to one real image than to the others like it."""

from dataclasses import dataclass, replace

import numpy as np

from tabir_audit.findings import Figures
from tabir_audit.images import Images
from tabir_audit.samples import Floats
from tabir_audit.synthetic.closeness import MOST_LISTED, against_chance
from tabir_audit.synthetic.files import Files
from tabir_audit.synthetic.images.likeness import Likeness

MOST_SEARCHED, MOST_MEASURED = 100_000, 2_000
# A near copy is at most this share as far from its original as from the fourth closest real image. Not the second,
# since real images have near twins too.
NEAR, RIVAL = 1 / 3, 3


@dataclass(frozen=True)
class NearCopies:
    """The result of a search for near copies.

    Attributes:
        synthetic: The synthetic images that are closest to a training image, the worst first.
        originals: The training image that each is closest to.
    """

    figures: Figures
    synthetic: Images
    originals: Images


def near_copies(files: Files[Images], likeness: Likeness, tests: int) -> NearCopies:
    """Searches for near copies. The holdout is searched with the training images, to show what chance does."""
    synthetic = files.synthetic.head(MOST_SEARCHED)
    train = files.train.where(~files.train.found_in(files.holdout)).distinct() or files.train.head(1)
    holdout = files.holdout.where(~files.holdout.found_in(files.train)).distinct() or files.holdout.head(1)
    distances, positions = likeness.closest(synthetic.values, np.concatenate([train.values, holdout.values]))
    ratios = distances[:, 0] / distances[:, : RIVAL + 1].max(1).clip(1e-6)
    closest, is_training = positions[:, 0], positions[:, 0] < len(train)
    copied, chance = (np.unique(closest[(ratios < NEAR) & side]) for side in (is_training, ~is_training))
    figures = {
        "searched": len(synthetic),
        "synthetic_rows": int(((ratios < NEAR) & is_training).sum()),
        **against_chance(replace(files, train=train, holdout=holdout), len(copied), len(chance), tests),
        "first_train_rows": sorted(train.names[copied].tolist())[:MOST_LISTED],
    }
    order = np.flatnonzero(is_training)[np.argsort(ratios[is_training], kind="stable")]
    worst = order[np.sort(np.unique(closest[order], return_index=True)[1])][:MOST_LISTED]
    return NearCopies(figures, synthetic.take(worst), train.take(closest[worst]))


def distances(files: Files[Images], likeness: Likeness) -> dict[str, Floats]:
    """Returns the distance to the closest training image, from synthetic images and from the holdout's."""
    synthetic, real = files.synthetic.values[:MOST_MEASURED], files.holdout.values[:MOST_MEASURED]
    found = likeness.closest(np.concatenate([synthetic, real]), files.train.values).distances[:, 0].round(6)
    return {"synthetic": found[: len(synthetic)], "holdout": found[len(synthetic) :]}
