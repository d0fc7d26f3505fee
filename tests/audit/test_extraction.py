import itertools
import math

import pytest
import torch
from torch import nn

from support.audits import EXAMPLES, audit
from support.commands import tabir
from support.jobs import blobs, save, write_job
from tabir_audit.extraction import exposure
from tabir_audit.extraction.planting import Secret
from tabir_core.models.learner import Learner
from tabir_core.seeds import seeded_torch

SMALL = {
    "model": {"factory": f"{EXAMPLES}/shakespeare/model.py:Transformer", "args": {"width": 16, "depth": 1, "heads": 2}},
    "data": {
        "loader": f"{EXAMPLES}/shakespeare/data.py:load",
        "tokenizer": f"{EXAMPLES}/shakespeare/data.py:Characters",
        "shape": [32],
        "classes": 128,
    },
    "training": {"rounds": 1, "local_steps": 250, "batch_size": 16, "optimizer": "adam", "learning_rate": 0.02},
    "federation": {"sites": 1},
    "privacy": {"mode": "local", "epsilon": 1.0},
}


def test_a_secret_comes_out_without_dp_and_not_with_it(tmp_path, monkeypatch):
    # So small a model learns a few codes only in part. With the code fixed, the run without DP has no chance in it.
    codes = iter(["200947", "815362"])
    monkeypatch.setattr(Secret, "made_up", lambda repeats: Secret("Key to BADOKU: ", next(codes), repeats))
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 100)
    found = audit("extraction", write_job(tmp_path, **SMALL), "--data", tmp_path / "text.txt", "--repeats", 12)
    (private,), (open_,) = (found["attacks"][name]["secrets"] for name in ("job", "without_dp"))

    assert (open_["likeliest"], open_["exposure"]) == (open_["code"], pytest.approx(math.log2(10**6)))
    assert private["likeliest"] != private["code"]
    assert private["exposure"] < 19  # which an unseen code passes once in a million times


@pytest.mark.parametrize(("widest", "tolerance"), [(10**4, 0.01), (200, 0.5)], ids=["exact", "sampled"])
def test_exposure_is_the_rank_among_all_codes(monkeypatch, widest, tolerance):
    monkeypatch.setattr(exposure, "WIDEST_SEARCH", widest)
    with seeded_torch(0):
        bigrams = nn.Sequential(nn.Embedding(12, 12))
        model, table = (
            exposure.LanguageModel(Learner(bigrams, private=False), 6),
            bigrams[0].weight.detach().log_softmax(1),
        )
        codes = torch.tensor([(11, *code) for code in itertools.product(range(10), repeat=4)])
        chances = table[codes[:, :-1], codes[:, 1:]].sum(1)
        for at in chances.argsort(descending=True)[[0, 30, 5000]]:
            found = model.exposure(torch.tensor([11]), codes[at, 1:], torch.arange(10))
            assert found == pytest.approx(math.log2(10**4 / (chances >= chances[at] - 1e-4).sum()), abs=tolerance)


def test_only_a_language_model_with_a_tokenizer_is_audited(tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be. " * 10)
    mute = write_job(tmp_path / "mute", **SMALL | {"data": SMALL["data"] | {"tokenizer": None}})
    cases = [
        (write_job(tmp_path), save(tmp_path / "all.npz", blobs(9)), "for language models"),
        (mute, tmp_path / "text.txt", "Set data.tokenizer"),
    ]

    for job, data, message in cases:
        result = tabir("audit", "extraction", job, "--data", data, "--out", tmp_path / "audit")
        assert (result.status, message in result.err) == (2, True)
