"""Measures how well scores tell members from non-members, with intervals that hold for small samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats
from sklearn.metrics import roc_curve

from tabir_audit.findings import Figures

Scores = NDArray[np.float64]

LOW_RATES = (0.001, 0.01, 0.1)
# A rate is withheld unless the sample would hold this many false positives at it.
FEWEST_ERRORS = 3
FEWEST_TRIALS = 20
# The chance that a verdict of `leaks` is luck, over all the attacks tried.
FALSE_ALARMS = 0.01
# With enough records any model differs from chance. Less than this is not called a leak.
LEAST_AUC, LEAST_EPSILON = 0.52, 0.5


def share_interval(hits: int, trials: int, error: float = 0.05) -> tuple[float, float]:
    """Returns the Clopper-Pearson interval for a proportion, at confidence 1 - `error`."""
    low = special.betaincinv(hits, trials - hits + 1, error / 2) if hits else 0
    high = special.betaincinv(hits + 1, trials - hits, 1 - error / 2) if hits < trials else 1
    return float(low), float(high)


def share(hits: ArrayLike) -> Figures | None:
    """Returns the share of true values with its 95% interval, or None if so few that it would span half the scale."""
    count, trials = int(np.count_nonzero(hits)), np.size(hits)
    return {"share": count / trials, "interval": share_interval(count, trials)} if trials >= FEWEST_TRIALS else None


@dataclass(frozen=True)
class Separation:
    """An attack's scores for members and for non-members. A higher score says "member"."""

    members: Scores
    others: Scores

    def auc(self, error: float = 0.05) -> tuple[float, float, float]:
        """Returns the AUC, with ties counting half, and the two ends of its interval (Newcombe, 2006)."""
        m, n = len(self.members), len(self.others)
        auc = float((stats.rankdata(np.concatenate([self.members, self.others]))[:m].sum() - m * (m + 1) / 2) / (m * n))
        grid = np.linspace(0, 1, 20_001)
        spread = 1 + ((m + n) / 2 - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
        inside = grid[(grid - auc) ** 2 <= stats.norm.isf(error / 2) ** 2 * grid * (1 - grid) * spread / (m * n)]
        return auc, float(inside.min(initial=auc)), float(inside.max(initial=auc))

    def positives(self, rate: float) -> tuple[int, int]:
        """Counts true and false positives at the lowest threshold whose false positive rate is at most `rate`."""
        threshold = np.sort(self.others)[-1 - int(rate * len(self.others))]
        return int((self.members > threshold).sum()), int((self.others > threshold).sum())

    def least_epsilon(self, delta: float, error: float) -> float:
        """Returns a lower bound on epsilon from the best threshold, since DP means TPR <= e^epsilon * FPR + delta."""
        rates = (0.0, *LOW_RATES)
        bounds = [0.0]
        for rate in rates:
            tpr = share_interval(self.positives(rate)[0], len(self.members), error / len(rates))[0]
            fpr = share_interval(int(rate * len(self.others)), len(self.others), error / len(rates))[1]
            bounds.append(math.log(max(tpr - delta, 1e-300) / fpr))
        return max(bounds)

    def leaks(self, attacks_tried: int) -> bool:
        """Tests whether the AUC or the bound on epsilon is clearly above chance, allowing for all attacks tried."""
        error = FALSE_ALARMS / attacks_tried
        return self.auc(error)[1] > LEAST_AUC or self.least_epsilon(0, error / 2) > LEAST_EPSILON

    def figures(self, delta: float = 0.0, rates: Sequence[float] = LOW_RATES) -> Figures:
        """Returns the AUC, the TPR at each false positive rate in `rates`, and the lower bound on epsilon.

        A rate of 0 means above every non-member of this sample, whatever its size.
        """
        auc, *interval = self.auc()
        hits = {f"{r:g}": None if 0 < r * len(self.others) < FEWEST_ERRORS else self.positives(r)[0] for r in rates}
        count = len(self.members)
        return {
            "auc": auc,
            "auc_interval": interval,
            "tpr_at_fpr": {rate: None if k is None else k / count for rate, k in hits.items()},
            "tpr_intervals": {rate: None if k is None else share_interval(k, count) for rate, k in hits.items()},
            "epsilon_lower_bound": self.least_epsilon(delta, 0.05),
        }

    def most_exposed(self, count: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns the positions of the members that score highest, and how many non-members score as high as each."""
        top = np.argsort(-self.members, kind="stable")[:count]
        return top, (self.others >= self.members[top, None]).sum(1)

    def curve(self) -> tuple[Scores, Scores]:
        """Returns the ROC curve's false and true positive rates."""
        is_member = np.arange(len(self.members) + len(self.others)) < len(self.members)
        fpr, tpr, _ = roc_curve(is_member, np.concatenate([self.members, self.others]))
        return fpr, tpr
