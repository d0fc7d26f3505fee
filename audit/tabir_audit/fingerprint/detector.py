"""Learns each source's fingerprint from samples, and says whose an image is."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from tabir_audit.samples import Floats, Positions, Singles

# Of each source's samples, the first shares are learnt and set the limits. The rest are kept for testing.
LEARNT, CALIBRATING = 0.6, 0.15
# The share of a known generator's images that may be called unknown.
DISOWNED = 0.05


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
    """`sources` holds as many traces of the real images as of each generator's."""

    def __init__(self, sources: Sequence[Singles]) -> None:
        learnt, calibrating, self._tested = parts(len(sources[0]))
        self._sources, self._scaler = sources, StandardScaler()
        x = self._scaler.fit_transform(np.concatenate([each[learnt] for each in sources]))
        self._model = LogisticRegression(C=10 / x.shape[1], max_iter=60, tol=1e-3)
        with warnings.catch_warnings(action="ignore"):  # stopping early is one more guard against learning by heart
            self._model.fit(x, np.arange(len(sources)).repeat(learnt.stop))
        self._profiles = [
            _Profile(each[learnt], each[calibrating], self._logits(each[calibrating])) for each in sources[1:]
        ]

    @property
    def knows_strangers(self) -> bool:
        """Whether there were enough samples to say that an image is unlike them."""
        return bool(np.isfinite(self._profiles[0].limits).all())

    def __call__(self, traces: Singles) -> Answers:
        logits = self._logits(traces)
        generator = logits.argmax(1)
        familiar = np.choose(generator, [profile.fits(traces, logits) for profile in self._profiles])
        return Answers(special.logsumexp(logits, 1) - math.log(logits.shape[1]), generator, familiar)

    def tested(self) -> list[Answers]:
        """For each source, on the samples that were kept back."""
        return [self(each[self._tested]) for each in self._sources]

    def _logits(self, traces: Singles) -> Floats:
        """Each generator's log odds against real."""
        scores = self._model.decision_function(self._scaler.transform(traces)).astype(np.float64)
        return np.asarray(scores[:, None] if scores.ndim == 1 else scores[:, 1:] - scores[:, :1])


class _Profile:
    """What one generator's images are like. A stranger falls between the known ones, or is odd in all its traces."""

    def __init__(self, learnt: Singles, traces: Singles, logits: Floats) -> None:
        self._mean, self._deviation = learnt.mean(0), learnt.std(0) + 0.1
        self._spread = LedoitWolf().fit(logits)
        measures = np.sort(self._strangeness(traces, logits))
        # Conformal limits: a further sample passes each with at most its part of the chance allowed.
        beyond = int(DISOWNED / len(measures) * (len(traces) + 1))
        self.limits = measures[:, -beyond] if beyond else np.full(len(measures), np.inf)

    def fits(self, traces: Singles, logits: Floats) -> NDArray[np.bool_]:
        return np.asarray((self.limits >= self._strangeness(traces, logits).T).all(1))

    def _strangeness(self, traces: Singles, logits: Floats) -> Floats:
        return np.stack([self._spread.mahalanobis(logits), np.square((traces - self._mean) / self._deviation).mean(1)])
