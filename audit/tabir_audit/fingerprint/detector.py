"""Learns each source's fingerprint from samples, and attributes images to their source."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from tabir_audit.fingerprint.traces import Traces
from tabir_audit.samples import Floats, Positions

# The shares of each source's samples to train on and to calibrate on. The rest are kept for testing.
LEARNT, CALIBRATING = 0.6, 0.15
# The share of a known generator's images that may be called unknown.
FALSE_UNKNOWN = 0.05
# The share of real images that may be called generated on their marks alone.
FALSE_GENERATED = 0.01
# Added to the variance of each pixel's noise, as a share of the average, since samples may be fewer than pixels.
RIDGE = 0.03


def split_slices(count: int) -> tuple[slice, slice, slice]:
    """Splits `count` samples into those to train on, to calibrate on, and to test on."""
    first, second = round(LEARNT * count), round((LEARNT + CALIBRATING) * count)
    return slice(first), slice(first, second), slice(second, count)


@dataclass(frozen=True)
class Answers:
    """The detector's output for a batch of images.

    Attributes:
        odds: The log odds that each image is generated, under an even prior.
        generator: The likeliest generator, numbered from 0.
        is_familiar: Whether the image is like that generator's samples.
    """

    odds: Floats
    generator: Positions
    is_familiar: NDArray[np.bool_]

    @property
    def is_generated(self) -> NDArray[np.bool_]:
        return self.odds > 0


class Detector:
    """Classifies images by two kinds of evidence: a source's average marks, and the covariance of its noise.

    `sources` holds the traces of the real images and then those of each generator, all equally many.
    """

    def __init__(self, sources: Sequence[Traces]) -> None:
        learnt, calibrating, self._tested = split_slices(len(sources[0]))
        self._sources = sources
        self._profiles = [_Profile(each[learnt]) for each in sources]
        self._linear = _fit_logistic([each.marks[learnt] for each in sources], 10 / sources[0].marks.shape[1])
        # Both fit what they learnt from too well, so other samples say how far each is to be trusted.
        evidence, nonconformity = zip(*(self._examine(each[calibrating]) for each in sources), strict=True)
        self._combiner = _fit_logistic(evidence, 3)
        real_odds = _pooled(evidence[0][:, : len(sources) - 1])
        self._marks_threshold = max(0, np.quantile(real_odds, 1 - FALSE_GENERATED, method="higher"))
        self._limits = np.array([_limits(each[:, at]) for at, each in enumerate(nonconformity[1:])])

    @property
    def knows_strangers(self) -> bool:
        """Whether there were enough samples to say that an image is from an unknown generator."""
        return bool(np.isfinite(self._limits).all())

    def __call__(self, traces: Traces) -> Answers:
        evidence, nonconformity = self._examine(traces)
        odds = _log_odds(self._combiner, evidence)[:, 1:]
        generator = odds.argmax(1)
        familiar = np.asarray((nonconformity[np.arange(len(traces)), generator] <= self._limits[generator]).all(1))
        # An unknown generator's noise fits no known one, so the combiner takes it for real. Its marks may still tell.
        suspicion = _pooled(evidence[:, : odds.shape[1]]) - self._marks_threshold
        return Answers(np.maximum(_pooled(odds), suspicion), generator, familiar)

    def tested(self) -> list[Answers]:
        """Returns the answers for each source's test samples."""
        return [self(each[self._tested]) for each in self._sources]

    def _examine(self, traces: Traces) -> tuple[Floats, Floats]:
        """Returns each image's evidence and, for each generator, three measures of how unlike its samples it is."""
        odds = _log_odds(self._linear, traces.marks)
        noise = np.column_stack([profile.noise_distance(traces) for profile in self._profiles])
        noise = noise[:, 1:] - noise[:, :1]  # some images are busier than others, whatever their source
        surprisal = special.logsumexp(odds, 1, keepdims=True) - odds[:, 1:]
        marks_distance = np.column_stack([profile.marks_distance(traces) for profile in self._profiles[1:]])
        return np.hstack([odds[:, 1:], noise]), np.dstack([surprisal, noise, marks_distance])


class _Profile:
    """The mean and spread of one source's marks, and a Gaussian model of its noise."""

    def __init__(self, traces: Traces) -> None:
        self._marks, self._deviations = traces.marks.mean(0), traces.marks.std(0) + 0.1
        self._grain, covariance = traces.grain.mean(0), np.cov(traces.grain.T, dtype=np.float32)
        ridge = RIDGE * covariance.diagonal().mean() + 1e-6
        self._root = linalg.cholesky(covariance + ridge * np.eye(len(covariance), dtype=np.float32), lower=True)

    def noise_distance(self, traces: Traces) -> Floats:
        """Returns the noise's log Mahalanobis distance. Each network can make only some patterns of noise."""
        whitened = linalg.solve_triangular(self._root, (traces.grain - self._grain).T, lower=True)
        return np.asarray(np.log1p(np.square(whitened).sum(0, np.float64)))

    def marks_distance(self, traces: Traces) -> Floats:
        """Returns the mean squared z-score of each image's marks."""
        return np.asarray(np.square((traces.marks - self._marks) / self._deviations).mean(1))


def _fit_logistic(sources: Sequence[NDArray[Any]], inverse_penalty: float) -> Pipeline:
    model = make_pipeline(StandardScaler(), LogisticRegression(C=inverse_penalty, max_iter=60, tol=1e-3))
    with warnings.catch_warnings(action="ignore"):  # stopping early is one more guard against learning by heart
        return model.fit(np.concatenate(sources), np.arange(len(sources)).repeat(len(sources[0])))


def _log_odds(model: Pipeline, x: NDArray[Any]) -> Floats:
    """Returns the log odds of each source against the first."""
    scores = model.decision_function(x).astype(np.float64)
    return np.asarray(np.outer(scores, [0, 1]) if scores.ndim == 1 else scores - scores[:, :1])


def _pooled(odds: Floats) -> Floats:
    """Turns each generator's log odds into the log odds of any generator."""
    return np.asarray(special.logsumexp(odds, 1) - math.log(odds.shape[1]))


def _limits(measures: Floats) -> Floats:
    """Returns conformal thresholds: a further sample exceeds each with at most its part of the chance allowed."""
    beyond = int(FALSE_UNKNOWN / measures.shape[1] * (len(measures) + 1))
    return np.sort(measures, 0)[-beyond] if beyond else np.full(measures.shape[1], np.inf)
