"""Measures how like the training images a set of images is."""

import numpy as np

from tabir_audit.findings import Figures
from tabir_audit.images import Images
from tabir_audit.rates import share
from tabir_audit.samples import Floats
from tabir_audit.synthetic.fidelity import total_variation
from tabir_audit.synthetic.files import Files
from tabir_audit.synthetic.geometry import nearest, squared_distances
from tabir_audit.synthetic.images.likeness import Likeness

MOST_IMAGES, NEIGHBOURS = 5_000, 3


def fidelity(files: Files[Images], likeness: Likeness) -> Figures:
    """Measures the Fréchet distance, precision, recall and class balance of the synthetic images and the holdout.

    The measures depend on the number of images, so both are measured on equally many.
    """
    count = min(MOST_IMAGES, len(files.synthetic), len(files.holdout))
    train = likeness(files.train.values[:MOST_IMAGES])
    figures = {}
    for name, images in (("synthetic", files.synthetic), ("holdout", files.holdout)):
        points = likeness(images.values[:count])
        figures[name] = {
            "frechet": frechet(points, train),
            "precision": share(within_reach(points, train)),
            "recall": share(within_reach(train, points)),
            "class_distance": _class_distance(images, files.train),
        }
    return {"images": count, **figures}


def frechet(one: Floats, other: Floats) -> float:
    """Returns the squared Fréchet distance between Gaussians fitted to two sets of points (Heusel et al., 2017)."""
    first, second = np.cov(one.T), np.cov(other.T)
    overlap = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0)).sum()
    return max(0.0, float(np.square(one.mean(0) - other.mean(0)).sum() + np.trace(first + second) - 2 * overlap))


def within_reach(points: Floats, among: Floats) -> list[bool]:
    """Marks points that are as near to one of `among` as that one's third neighbour (Kynkäänniemi et al., 2019)."""
    reach = nearest(among, among, NEIGHBOURS + 1).distances[:, -1] ** 2 + 1e-9
    return [bool((squares <= reach).any()) for squares in squared_distances(points, among)]


def _class_distance(one: Images, other: Images) -> float | None:
    return None if one.labels is None or other.labels is None else total_variation(one.labels, other.labels)
