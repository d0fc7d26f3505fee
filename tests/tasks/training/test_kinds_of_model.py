"""Models as users have them: pretrained, padded, from Hugging Face, or written in older styles."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tabir
from support.commands import tabir as command
from support.jobs import BASE, MASKED, PRIVATE, blobs, save, write_job
from support.models import IMAGES, VECTORS, one_record_loop, records_for
from tabir_client.dp_sgd.preflight import preflight
from tabir_core.models.learner import Learner

EVERY = torch.arange(13)


def pair(records):
    return records.inputs, records.targets


def assert_clipped_as_in_a_loop(module, reference, records, device):
    learner = Learner(module.to(device), private=True)
    clipper = preflight(learner, records.take(EVERY[:1]), 0.1)
    expected = one_record_loop(reference, records, 0.1)

    assert clipper.batched
    assert_close(dict(clipper.clipped_sum(records, EVERY)), expected, atol=2e-4, rtol=1e-3, check_device=False)
    return clipper


def pretrained(trainable=True):
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten())
    module += nn.Sequential(nn.Linear(36, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    for _ in range(5):
        module(3 * torch.randn(8, *IMAGES) + 1)
    module[1].requires_grad_(trainable)
    return module.eval()


@pytest.mark.parametrize("trainable", [True, False])
def test_batchnorm_in_evaluation_mode_is_clipped_in_one_batched_pass(trainable, device):
    module = pretrained(trainable)
    clipper = assert_clipped_as_in_a_loop(copy.deepcopy(module), module, records_for(IMAGES), device)

    assert not clipper.batched.copied


@pytest.mark.parametrize("mode", ["local", "shared", "off"])
def test_under_dp_it_keeps_its_statistics_and_without_dp_it_trains_them(mode, device):
    module, data = pretrained(), pair(records_for(IMAGES, 60))
    job = BASE | {"data": {}, "privacy": {"mode": mode}, "aggregation": MASKED}
    trained = tabir.simulate(job, data, model=module, test=(-data[0], data[1]), device=device).model

    assert torch.equal(trained[1].running_var, module[1].running_var) == (mode != "off")
    assert not torch.equal(trained[1].weight, module[1].weight)


def test_the_refusal_of_batchnorm_says_how_to_keep_a_pretrained_one():
    with pytest.raises(tabir.InputError, match=r"If it is pretrained, call \.eval\(\)"):
        preflight(Learner(pretrained().train(), private=True), records_for(IMAGES).take(EVERY[:1]), 1.0)


class Words(nn.Module):
    def __init__(self, tie):
        super().__init__()
        self.tie, self.table, self.head = tie, nn.Embedding(11, 6, padding_idx=3), nn.Linear(6, 11)
        if tie == "layer":
            self.head.weight = self.table.weight

    def forward(self, tokens):
        hidden = self.table(tokens).mean(1)
        return hidden @ self.table.weight.T if self.tie == "product" else self.head(hidden)


@pytest.mark.parametrize("mode", ["local", "shared"])
@pytest.mark.parametrize("tie", [None, "layer", "product"])
def test_the_row_for_padding_stays_zero_unless_a_tied_weight_trains_it(mode, tie):
    job = BASE | {"data": {}, "privacy": {"mode": mode}, "aggregation": MASKED}
    job["training"] = {"rounds": 2, "optimizer": "adam"}
    module = Words(tie)
    table = tabir.simulate(job, pair(records_for("tokens", 60)), model=module).model.table.weight

    assert (table != module.table.weight).any(1).tolist() == [row != 3 or tie is not None for row in range(11)]


class Halving(nn.Linear):
    def forward(self, x):
        x /= 2
        return super().forward(x)


@pytest.mark.parametrize("first", [Halving(4, 4), nn.LeakyReLU(inplace=True)])
def test_a_model_may_change_its_input_in_place(first, device):
    module, records = nn.Sequential(first, nn.Linear(4, 3)), records_for(VECTORS)
    clipper = preflight(Learner(copy.deepcopy(module).to(device), private=True), records.take(EVERY[:1]), 0.1)

    found = clipper.clipped_sum(records, EVERY)
    assert_close(dict(found), one_record_loop(module, records_for(VECTORS), 0.1), check_device=False)
    assert torch.equal(records.inputs, records_for(VECTORS).inputs)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("mode", ["local", "off"])
def test_the_older_weight_normalisation_trains(mode, device):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)))

    data, test = pair(blobs(1500)), pair(blobs(300, 1))
    job = BASE | {"privacy": {"mode": mode}, "training": {"rounds": 6}}

    assert tabir.simulate(job, data, model=build(), test=test, device=device).summary.metrics["accuracy"] > 0.9
    assert_clipped_as_in_a_loop(build(), build(), records_for(VECTORS), device)


@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.CrossEntropyLoss(),
        lambda outputs, targets: functional.cross_entropy(outputs.view(-1, 3), targets),
        lambda outputs, targets: functional.cross_entropy(outputs.logits, targets),
        lambda outputs, targets: functional.cross_entropy(outputs[0], targets),
    ],
    ids=["default", "torch's", "of a tensor", "of the object", "of its first item"],
)
def test_a_hugging_face_classifier_trains_from_its_logits(loss):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    module = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=11, num_labels=3, **sizes))
    data, x, y = pair(records_for("tokens", 30)), torch.randint(11, (9, 5)).flip(1), torch.arange(9) % 3
    job = BASE | {"data": {}, "privacy": PRIVATE, "training": {"rounds": 1}}
    result = tabir.simulate(job, data, model=module, loss=loss, test=(x, y))

    expected = functional.cross_entropy(result.model(x).logits, y).item()
    assert result.summary.metrics["loss"] == pytest.approx(expected, rel=1e-4)


WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(WEIGHTS), lambda outputs, targets: functional.cross_entropy(outputs, targets, WEIGHTS)],
    ids=["in a module", "in a global"],
)
def test_a_losss_own_tensors_follow_the_model_to_its_device(loss):
    """torch's meta device refuses to mix with the CPU, as a GPU does."""
    learner = Learner(nn.Linear(4, 3), loss, private=False)
    learner.move_to(torch.device("cuda" if torch.cuda.is_available() else "meta"))
    batch = learner.prepare(blobs(5).take(torch.arange(5)))

    assert learner.mean_loss(batch).device == learner.device
    assert WEIGHTS.is_cpu


@pytest.mark.parametrize("setting", ["model.factory=own.py:other", "model.loss=own.py:loss"])
def test_a_run_made_with_set_is_opened_with_the_same_set(tmp_path, setting):
    code = """
    def other(): return nn.Linear(4, 3)
    def loss(outputs, targets): return nn.functional.cross_entropy(outputs, targets)
    """
    job, data, run = write_job(tmp_path, code), save(tmp_path / "all.npz", blobs(30)), tmp_path / "run"
    command("simulate", job, "--data", data, "--set", setting, "--out", run)
    predict = ["predict", run, data, "--job", job, "--out", tmp_path / "out.csv"]
    audit = ["audit", "model-inversion", run, "--truth", data, "--job", job, "--out", tmp_path / "audit"]

    for arguments in (predict, audit):
        refused = command(*arguments)
        assert (refused.status, f"--set {setting}" in " ".join(refused.err.split())) == (2, True)
        assert command(*arguments, "--set", setting).status == 0
