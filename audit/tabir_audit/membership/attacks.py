"""Membership inference attacks. Each scores the candidates from the model's answers, without knowing the members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingClassifier

from tabir_audit.membership.shadows import Shadow
from tabir_audit.queries import Answers
from tabir_audit.rates import Scores

# A record's own variance comes from few shadows, so it counts for little until there are about this many.
PRIOR_SHADOWS = 16


@dataclass(frozen=True)
class View:
    """The attacked model's answers on the candidates, and on `strangers`: records that no model has trained on."""

    candidates: Answers
    strangers: Answers


Attack = Callable[[View], Scores]


def loss_threshold(shadows: Sequence[Shadow]) -> Attack:
    """Scores a record by its negative loss, since a model fits its members better (Yeom et al., 2018)."""
    return lambda view: -view.candidates.losses


def shadow_classifier(shadows: Sequence[Shadow]) -> Attack:
    """Trains a classifier on the shadow models' answers about members and non-members (Shokri et al., 2017)."""

    def features(answers: Answers) -> Scores:
        return np.column_stack([answers.confidence, answers.details])

    classifier = HistGradientBoostingClassifier(max_iter=60, max_depth=4, early_stopping=False, random_state=0)
    classifier.fit(np.vstack([features(s.candidates) for s in shadows]), np.concatenate([s.held for s in shadows]))
    return lambda view: classifier.decision_function(features(view.candidates))


def lira(shadows: Sequence[Shadow]) -> Attack:
    """Scores a record by the likelihood ratio of LiRA (Carlini et al., 2022).

    It asks whether the model's confidence is more like that of shadow models with the record, or without it.
    """
    confidence = np.stack([s.candidates.confidence for s in shadows])
    held = np.stack([s.held for s in shadows])
    mean_in, mean_out = confidence.mean(0, where=held), confidence.mean(0, where=~held)
    squares = ((confidence - np.where(held, mean_in, mean_out)) ** 2).sum(0)
    freedom = len(shadows) - 2
    deviation = np.sqrt((squares + PRIOR_SHADOWS * squares.mean() / freedom) / (freedom + PRIOR_SHADOWS)) + 1e-12

    def attack(view: View) -> Scores:
        seen = view.candidates.confidence
        return np.asarray(stats.norm.logpdf(seen, mean_in, deviation) - stats.norm.logpdf(seen, mean_out, deviation))

    return attack


def rmia(shadows: Sequence[Shadow]) -> Attack:
    """Scores a record x by RMIA (Zarifzadeh et al., 2024).

    The score is the share of strangers z with Pr(x | model) / Pr(x) > Pr(z | model) / Pr(z).
    """
    usual_x = special.logsumexp([-s.candidates.losses for s in shadows], 0)
    usual_z = special.logsumexp([-s.strangers.losses for s in shadows], 0)

    def attack(view: View) -> Scores:
        x, z = -view.candidates.losses - usual_x, np.sort(-view.strangers.losses - usual_z)
        # Between and beyond the strangers, x's own ratio breaks the ties.
        return np.asarray((np.searchsorted(z, x) + special.expit(x + np.log(len(shadows)))) / (len(z) + 1))

    return attack


ATTACKS = {"loss": loss_threshold, "shadow": shadow_classifier, "lira": lira, "rmia": rmia}
