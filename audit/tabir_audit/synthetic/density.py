"""A Gaussian kernel density estimate with full covariance and Silverman's factor: SciPy's, but never singular."""

import math

import numpy as np

from tabir_audit.samples import Floats
from tabir_audit.synthetic.geometry import squared_distances

# A direction with less than this share of its columns' variance counts as having none.
FLAT = 1e-10


class Kde:
    """A Gaussian KDE of `rows`. `bandwidth` multiplies Silverman's factor, and `ridge` is added to each variance."""

    def __init__(self, rows: Floats, bandwidth: float = 1.0, ridge: float = 0.0) -> None:
        self.count, self.mean, self.bandwidth = len(rows), rows.mean(0), bandwidth
        centred = (rows - self.mean) * (np.ptp(rows, axis=0) > 0)  # a constant's mean can be off by rounding
        covariance = centred.T @ centred / (self.count - 1) + ridge * np.eye(rows.shape[1])
        scale = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
        variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        self.dimensions = int((variances > FLAT).sum())
        deviations = np.sqrt(variances.clip(FLAT))
        self._whitening = axes / deviations / scale[:, None]
        self.log_volume = float(np.log(deviations * scale).sum())
        self.rows = self.whiten(rows)
        self.single = self.rows.astype(np.float32)

    def whiten(self, points: Floats) -> Floats:
        """Maps points to coordinates in which the rows have zero mean and identity covariance."""
        return np.asarray((points - self.mean) @ self._whitening)

    def factor(self, count: int) -> float:
        """Returns the kernel's standard deviation, in whitened coordinates, for `count` rows."""
        return self.bandwidth * math.pow(count * (self.dimensions + 2) / 4, -1 / (self.dimensions + 4))

    def log_normaliser(self, count: int) -> float:
        """Returns the log of what divides the sum of `count` kernels, to make it a density."""
        return math.log(count) + self.dimensions * math.log(self.factor(count) * math.tau**0.5) + self.log_volume

    def log_density(self, points: Floats) -> Floats:
        h = self.factor(self.count)
        sums = [log_sum_exp(squares / (-2 * h**2)) for squares in squared_distances(self.whiten(points), self.rows)]
        return np.array(sums) - self.log_normaliser(self.count)


def log_sum_exp(terms: Floats) -> Floats:
    """Takes log-sum-exp along the last axis. It overwrites `terms`, and so is several times faster than SciPy's."""
    largest = terms.max(-1, keepdims=True)
    terms -= largest
    return np.asarray(largest[..., 0] + np.log(np.exp(terms, out=terms).sum(-1)))
