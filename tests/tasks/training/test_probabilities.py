"""Models that end in a sigmoid or a softmax."""

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

from support.commands import tabir
from support.jobs import blobs, save, write_job
from tabir_core.models.learner import Learner
from tabir_core.summary import Summary

CODE = """
class Ending(nn.Linear):
    def forward(self, inputs):
        return {ending}

def build():
    return Ending(4, {outputs})

loss = {loss}
"""
SIGMOID = {"ending": "torch.sigmoid(super().forward(inputs)).squeeze(1)", "outputs": 1, "loss": "nn.BCELoss()"}
SOFTMAX = {
    "ending": "super().forward(inputs).softmax(1)",
    "outputs": 2,
    "loss": "lambda outputs, targets: nn.functional.nll_loss(outputs.log(), targets)",
}


class Ending(nn.Linear):
    def __init__(self, ending):
        super().__init__(4, 2)
        self.ending = ending

    def forward(self, inputs):
        return self.ending(super().forward(inputs))


def simulate(folder, code, loss="own.py:loss"):
    model, training = {"factory": "own.py:build", "loss": loss}, {"rounds": 4, "learning_rate": 0.5}
    job = write_job(folder, CODE.format(**code), model=model, data={"classes": 2}, training=training)
    data, held = (save(folder / f"{seed}.npz", blobs(150, seed, classes=2)) for seed in (0, 1))
    return tabir("simulate", job, "--data", data, "--test", held, "--site-test", held, "--out", folder / "run")


@pytest.mark.parametrize("code", [SIGMOID, SOFTMAX], ids=["sigmoid", "softmax"])
def test_scores_and_predictions_are_of_the_models_own_probabilities(tmp_path, code):
    assert simulate(tmp_path, code).status == 0
    run, held = tmp_path / "run", blobs(150, 1, classes=2)
    tabir("predict", run, tmp_path / "1.npz", "--job", tmp_path / "job.toml", "--out", tmp_path / "answers.csv")

    logits = nn.functional.linear(held.inputs, **load_file(run / "model.safetensors"))
    chances = logits[:, 0].sigmoid() if code is SIGMOID else logits.softmax(1)[:, 1]
    accuracy, summary = float(((chances > 0.5) == held.targets).double().mean()), Summary.read(run)
    assert accuracy > 0.9
    assert [summary.metrics["accuracy"], summary.site_scores.metrics["accuracy"]] == pytest.approx([accuracy] * 2)
    assert summary.site_scores.metrics["auc"] == pytest.approx(roc_auc_score(held.targets, chances), abs=1e-3)
    assert pd.read_csv(tmp_path / "answers.csv").probability_1.tolist() == pytest.approx(chances.tolist(), abs=1e-6)


def test_the_default_loss_refuses_to_follow_a_sigmoid(tmp_path):
    result = simulate(tmp_path, SIGMOID, loss=None)

    assert result.status == 2
    assert "Remove the model's last sigmoid" in result.err


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("ending", [nn.Sigmoid(), lambda z: z.sigmoid()[:, 1:].clone(), lambda z: z.softmax(1)[:, 0]])
def test_logits_undo_the_ending(ending, autocast):
    outputs, logits = Learner(Ending(ending), private=False, autocast=autocast).outputs_and_logits(torch.rand(5, 4))

    assert_close(logits.sigmoid().float(), outputs)


@pytest.mark.parametrize(
    "ending", [lambda z: z * z.sigmoid(), lambda z: z.sigmoid().mul_(4), lambda z: z.softmax(1).log(), nn.Identity()]
)
def test_other_outputs_are_logits_already(ending):
    outputs, logits = Learner(Ending(ending), private=False).outputs_and_logits(torch.rand(5, 4))

    assert logits is outputs
