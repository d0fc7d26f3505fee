"""The bound stays under the claim for Tabir, and passes it when the noise or the clipping is broken."""

import math

import numpy as np
import pytest
from scipy import stats

from support.audits import audit
from support.commands import tabir
from support.jobs import MASKED, write_job
from tabir_audit.epsilon.bound import best_bound, least_epsilon
from tabir_client.dp_sgd import Clipper
from tabir_core.privacy.mechanism import NoiseMechanism

MODES = {
    "local": {"privacy": {"mode": "local", "epsilon": 2.0}, "training": {"batch_size": 250}},
    "shared": {"privacy": {"mode": "shared", "epsilon": 2.0, "sample_rate": 0.5}, "aggregation": MASKED},
}


@pytest.fixture(params=MODES)
def run(request, tmp_path):
    return lambda rows=1000: audit("epsilon", write_job(tmp_path, **MODES[request.param]), "--rows", rows)


def test_tabir_keeps_its_claim(run):
    found = run(4000)

    assert found["verdict"] == "no leak found"
    assert found["attacks"]["canaries"]["epsilon_lower_bound"] < 2
    assert found["attacks"]["canaries"]["auc"] > 0.52  # the canaries went through: 0.57, give or take 0.01


def test_far_too_little_noise_is_caught(run, monkeypatch):
    add_noise = NoiseMechanism._add_noise
    monkeypatch.setattr(
        NoiseMechanism, "_add_noise", lambda mechanism, flat, deviation: add_noise(mechanism, flat, deviation / 10)
    )

    assert run()["verdict"] == "leaks"


def test_no_clipping_is_caught(run, monkeypatch):
    clip = Clipper._clip

    def unclipped(clipper, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(clipper, "clip", 1e9 if clipper.clip == 1 else clipper.clip)
            return clip(clipper, *arguments)

    monkeypatch.setattr(Clipper, "_clip", unclipped)

    assert run()["verdict"] == "leaks"


def test_a_claim_beyond_the_canaries_reach_is_inconclusive(tmp_path):
    found = audit("epsilon", write_job(tmp_path, privacy={"mode": "local", "epsilon": 8.0}), "--rows", 100)

    assert (found["verdict"], "raise --rows" in found["headline"]) == ("inconclusive", True)


def test_a_job_without_dp_has_no_epsilon(tmp_path):
    result = tabir("audit", "epsilon", write_job(tmp_path), "--out", tmp_path / "audit")

    assert (result.status, "claims no epsilon" in result.err) == (2, True)


def test_without_delta_the_bound_is_the_logit_of_clopper_and_pearsons():
    share = stats.beta.ppf(0.05, 75, 26)

    assert least_epsilon(100, 100, 75, 0, 0.05) == pytest.approx(math.log(share / (1 - share)), abs=1e-3)
    assert 0.6 < least_epsilon(1000, 100, 75, 1e-4, 0.05) < least_epsilon(100, 100, 75, 1e-4, 0.05)


def test_the_bound_is_nearly_tight_for_randomised_response():
    rng = np.random.default_rng(0)
    is_in = rng.random(20_000) < 0.5
    scores = (is_in ^ (rng.random(20_000) < 1 / (1 + math.e))) + rng.random(20_000) / 2

    assert 0.9 < best_bound(scores, is_in, 0)["epsilon_lower_bound"] < 1
