import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tabir_audit.findings import Control, Findings
from tabir_audit.rates import Separation


def test_auc_with_ties_is_scikit_learns():
    rng = np.random.default_rng(0)
    members, others = rng.integers(1, 6, 70).astype(float), rng.integers(0, 5, 50).astype(float)

    assert Separation(members, others).auc()[0] == pytest.approx(
        roc_auc_score([1] * 70 + [0] * 50, [*members, *others])
    )


def test_the_auc_interval_covers_the_true_value_as_often_as_it_says():
    rng, true = np.random.default_rng(0), stats.norm.cdf(1 / math.sqrt(2))
    intervals = [Separation(rng.normal(1, 1, 60), rng.normal(0, 1, 60)).auc()[1:] for _ in range(400)]

    assert 0.92 < np.mean([low <= true <= high for low, high in intervals]) < 0.99


def test_tied_scores_find_no_one():
    figures = Separation(np.ones(500), np.ones(500)).figures()

    assert (figures["auc"], figures["tpr_at_fpr"]["0.1"], figures["epsilon_lower_bound"]) == (0.5, 0, 0)


def test_rates_that_fifty_non_members_cannot_resolve_are_withheld():
    figures = Separation(np.arange(50) + 30.0, np.arange(50.0)).figures()

    assert figures["tpr_at_fpr"] == {"0.001": None, "0.01": None, "0.1": 35 / 50}


def test_chance_is_seldom_a_leak():
    rng = np.random.default_rng(0)

    assert sum(Separation(*rng.normal(size=(2, 100))).leaks(1) for _ in range(100)) <= 2


def test_the_bound_on_randomised_response_is_just_under_its_epsilon():
    rng, truthful = np.random.default_rng(0), math.exp(2.2) / (1 + math.exp(2.2))
    members, others = (1.0 * (rng.random(100_000) < chance) for chance in (truthful, 1 - truthful))

    assert 2.1 < Separation(members, others).least_epsilon(0, 0.05) < 2.2


@pytest.mark.parametrize(
    ("found", "must_leak", "must_not_leak", "verdict"),
    [
        (False, True, False, "no leak found"),
        (True, True, False, "leaks"),
        (True, False, False, "leaks"),
        (False, False, False, "inconclusive"),
        (True, True, True, "inconclusive"),
        (False, True, True, "inconclusive"),
    ],
)
def test_the_verdict_rests_on_the_controls(found, must_leak, must_not_leak, verdict):
    controls = {
        name: Control(case="", leaked=leaked, figures={})
        for name, leaked in [("must_leak", must_leak), ("must_not_leak", must_not_leak)]
    }

    assert (
        Findings(audit="", leak_found=found, headline="", attacker_knows=[], attacks={}, **controls).verdict == verdict
    )
