"""Learns each source's fingerprint from samples, and says whose an image is."""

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

# Of each source's samples, the first shares are learnt, and set weights and limits. The rest are kept for testing.
LEARNT, CALIBRATING = 0.6, 0.15
# The share of a known generator's images that may be called unknown.
DISOWNED = 0.05
# The share of real images that may be called generated on their marks alone.
SUSPECTED = 0.01
# Added to the variance of each pixel's noise, as a share of the average, since samples may be fewer than pixels.
RIDGE = 0.03


def parts(count: int) -> tuple[slice, slice, slice]:
    first, second = round(LEARNT * count), round((LEARNT + CALIBRATING) * count)
    return slice(first), slice(first, second), slice(second, count)


@dataclass(frozen=True)
class Answers:
    # Log odds that each image is generated, had that been as likely as not.
    odds: Floats
    # The likeliest generator, from 0, and whether the image is like that one's samples.
    generator: Positions
    is_familiar: NDArray[np.bool_]

    @property
    def is_generated(self) -> NDArray[np.bool_]:
        return self.odds > 0


class Detector:
    """Weighs two kinds of evidence: a source's average marks, and how its pixels' noise varies together.

    `sources` holds as many traces of the real images as of each generator's.
    """

    def __init__(self, sources: Sequence[Traces]) -> None:
        learnt, calibrating, self._tested = parts(len(sources[0]))
        self._sources, self._profiles = sources, [_Profile(each[learnt]) for each in sources]
        self._linear = _fitted([each.marks[learnt] for each in sources], 10 / sources[0].marks.shape[1])
        # Both fit what they learnt from too well, so other samples say how far each is to be trusted.
        evidence, strangeness = zip(*(self._examine(each[calibrating]) for each in sources), strict=True)
        self._weigher = _fitted(evidence, 3)
        self._usual = max(0, np.quantile(_pooled(evidence[0][:, : len(sources) - 1]), 1 - SUSPECTED, method="higher"))
        self._limits = np.array([_limits(each[:, at]) for at, each in enumerate(strangeness[1:])])

    @property
    def knows_strangers(self) -> bool:
        """Whether there were enough samples to say that an image is unlike them."""
        return bool(np.isfinite(self._limits).all())

    def __call__(self, traces: Traces) -> Answers:
        evidence, strangeness = self._examine(traces)
        odds = _log_odds(self._weigher, evidence)[:, 1:]
        generator = odds.argmax(1)
        familiar = np.asarray((strangeness[np.arange(len(traces)), generator] <= self._limits[generator]).all(1))
        # A stranger's noise fits no known generator, so the weigher takes it for real. Its marks may still tell.
        suspicion = _pooled(evidence[:, : odds.shape[1]]) - self._usual
        return Answers(np.maximum(_pooled(odds), suspicion), generator, familiar)

    def tested(self) -> list[Answers]:
        """For each source, on the samples that were kept back."""
        return [self(each[self._tested]) for each in self._sources]

    def _examine(self, traces: Traces) -> tuple[Floats, Floats]:
        """For each image, the evidence; and for each generator, three measures of how unlike its samples it is."""
        odds = _log_odds(self._linear, traces.marks)
        misfits = np.column_stack([profile.misfit(traces) for profile in self._profiles])
        misfits = misfits[:, 1:] - misfits[:, :1]  # some images are busier than others, whatever their source
        doubts = special.logsumexp(odds, 1, keepdims=True) - odds[:, 1:]
        oddness = np.column_stack([profile.oddness(traces) for profile in self._profiles[1:]])
        return np.hstack([odds[:, 1:], misfits]), np.dstack([doubts, misfits, oddness])


class _Profile:
    """What one source's images are like."""

    def __init__(self, traces: Traces) -> None:
        self._marks, self._deviations = traces.marks.mean(0), traces.marks.std(0) + 0.1
        self._grain, covariance = traces.grain.mean(0), np.cov(traces.grain.T, dtype=np.float32)
        ridge = RIDGE * covariance.diagonal().mean() + 1e-6
        self._root = linalg.cholesky(covariance + ridge * np.eye(len(covariance), dtype=np.float32), lower=True)

    def misfit(self, traces: Traces) -> Floats:
        """The log of Mahalanobis's distance. A network can make only some patterns of noise, and each makes others."""
        whitened = linalg.solve_triangular(self._root, (traces.grain - self._grain).T, lower=True)
        return np.asarray(np.log1p(np.square(whitened).sum(0, np.float64)))

    def oddness(self, traces: Traces) -> Floats:
        return np.asarray(np.square((traces.marks - self._marks) / self._deviations).mean(1))


def _fitted(sources: Sequence[NDArray[Any]], freedom: float) -> Pipeline:
    model = make_pipeline(StandardScaler(), LogisticRegression(C=freedom, max_iter=60, tol=1e-3))
    with warnings.catch_warnings(action="ignore"):  # stopping early is one more guard against learning by heart
        return model.fit(np.concatenate(sources), np.arange(len(sources)).repeat(len(sources[0])))


def _log_odds(model: Pipeline, x: NDArray[Any]) -> Floats:
    """Of each source against the first."""
    scores = model.decision_function(x).astype(np.float64)
    return np.asarray(np.outer(scores, [0, 1]) if scores.ndim == 1 else scores - scores[:, :1])


def _pooled(odds: Floats) -> Floats:
    """From each generator's log odds to those of any."""
    return np.asarray(special.logsumexp(odds, 1) - math.log(odds.shape[1]))


def _limits(measures: Floats) -> Floats:
    """Conformal: a further sample passes each limit with at most its part of the chance allowed."""
    beyond = int(DISOWNED / measures.shape[1] * (len(measures) + 1))
    return np.sort(measures, 0)[-beyond] if beyond else np.full(measures.shape[1], np.inf)
