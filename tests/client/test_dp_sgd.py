"""What really leaves a private site."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from support.accountant import independent_epsilon
from support.commands import tabir
from support.federation import Federation, phase_of, train
from support.jobs import MASKED, PRIVATE, REGRESSION, blob_sites, blobs, make_job
from support.models import one_record_loop
from tabir_client.statement import statement
from tabir_core.data.records import TensorRecords
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner
from tabir_core.privacy.randomness import SecureRandom
from tabir_ingest.loading import load_records

ALONE = {"sites": 1}


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(
        SecureRandom,
        "normals",
        lambda self, count, device, again: [torch.zeros(count, dtype=torch.float64, device=device)],
    )


@pytest.mark.parametrize(
    ("rows", "batch", "public_rows"), [(101, 100, 100), (20, 1, 20), (1234, 50, 1200), (30, 64, 30)]
)
def test_released_noise_is_what_the_ledger_claims_and_dp_accounting_agrees(tmp_path, rows, batch, public_rows, device):
    """With inputs of zero the weight has no gradient, so all of its update is noise."""
    steps, rate, clip = 6, 0.3, 0.7
    training = {"rounds": 2, "local_steps": steps, "batch_size": batch, "learning_rate": rate}
    job = make_job(
        tmp_path, data={"shape": [20_000]}, training=training, privacy=PRIVATE | {"clip": clip}, federation=ALONE
    )
    records = TensorRecords(torch.zeros(rows, 20_000), blobs(rows).targets)
    federation, sent = Federation(job, [records], tmp_path, device=device), []
    federation.link = lambda name, request: sent.append(federation.deliver(name, request)) or sent[-1]
    summary = federation.run()

    claim = json.loads(tabir("budget", tmp_path / "site-0", "--json").out)
    (event,) = claim["events"]
    assert (event["sample_rate"], event["steps"]) == (min(1, batch / public_rows), 2 * steps)
    deviation = rate * math.sqrt(steps) * event["noise_multiplier"] * clip / min(batch, public_rows)
    updates = torch.stack([answer.tensors["strategy/delta/1.weight"].flatten() for answer in sent[:2]])
    assert updates.std(1).tolist() == pytest.approx([deviation] * 2, rel=0.017)
    assert abs(torch.corrcoef(updates)[0, 1]) < 0.025
    assert claim["epsilon"] - 0.03 < independent_epsilon(claim["events"], claim["delta"]) <= claim["epsilon"] <= 3
    assert summary.privacy.epsilon == claim["epsilon"]


def test_records_are_sampled_at_the_ledgers_rate(tmp_path, no_noise):
    """Each record has a coordinate of its own, which moves by a fixed amount each time that it is sampled."""
    rows, steps = 1049, 40
    training = {"rounds": 1, "local_steps": steps, "batch_size": 250, "learning_rate": 250.0}
    job = make_job(tmp_path, data=REGRESSION | {"shape": [rows]}, training=training, privacy=PRIVATE, federation=ALONE)
    federation = Federation(job, [TensorRecords(torch.eye(rows), torch.full((rows,), 1e7))], tmp_path)
    start = federation.committed()["weights"]["1.weight"]
    federation.run()

    times_sampled = (federation.model()["1.weight"] - start) * math.sqrt(2)
    assert statement(tmp_path / "site-0").events[0].sample_rate == 0.25
    assert times_sampled.mean().item() == pytest.approx(steps * 0.25, abs=0.5)
    assert times_sampled.var().item() == pytest.approx(steps * 0.25 * 0.75, rel=0.25)


@pytest.mark.parametrize("mu", [0, 10])
def test_fedprox_pulls_after_clipping(tmp_path, no_noise, mu):
    training = {"rounds": 1, "local_steps": 3, "batch_size": 1000, "learning_rate": 0.05}
    strategy = {"name": "fedprox", "mu": mu}
    job = make_job(tmp_path, training=training, strategy=strategy, privacy=PRIVATE | {"clip": 0.1}, federation=ALONE)
    model, records = Learner.of(job).module, blobs(40)
    anchor = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(3):
        clipped = one_record_loop(model, records, 0.1)
        for name, weight in model.state_dict().items():
            weight -= 0.05 * (clipped[name] / 40 + mu * (weight - anchor[name]))

    assert_close(train(job, [records], tmp_path).model(), dict(model.state_dict()), atol=1e-6, rtol=0)


def test_scaffolds_control_is_made_of_the_noised_gradients(tmp_path):
    training = {"rounds": 1, "local_steps": 4, "learning_rate": 0.2}
    job = make_job(tmp_path, training=training, strategy={"name": "scaffold"}, privacy=PRIVATE, federation=ALONE)
    federation = Federation(job, [blobs(100)], tmp_path)
    start = federation.committed()["weights"]
    federation.run()

    for name, tensor in federation.model().items():
        assert_close(federation.committed()["strategy"][f"c_sum/{name}"] / 100, (start[name] - tensor) / (4 * 0.2))


def test_the_same_seed_gives_other_noise_and_other_dropout(tmp_path, request):
    code = "def build(): return nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 3))"
    job = make_job(tmp_path, code, model={"factory": "own.py:build"}, privacy=PRIVATE, federation=ALONE)
    for trial in ("with noise", "without"):
        one, two = (train(job, [blobs(30)], tmp_path / f"{trial} {run}").model() for run in "ab")
        assert not torch.allclose(one["0.weight"], two["0.weight"], atol=1e-4)
        request.getfixturevalue("no_noise")


def test_dict_records_with_mostly_empty_samples(tmp_path):
    code = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(2, 3), nn.Embedding(5, 3)

        def forward(self, numbers, token):
            return self.left(numbers) + self.right(token)

    def load(path):
        return [{"numbers": torch.ones(2) * i, "token": i % 5, "label": i % 3} for i in range(20)]
    """
    data = {"loader": "own.py:load", "shape": None}
    job = make_job(
        tmp_path,
        code,
        model={"factory": "own.py:Pair"},
        data=data,
        training={"batch_size": 1},
        privacy=PRIVATE,
        federation=ALONE,
    )
    summary = Federation(job, [load_records(job, tmp_path)], tmp_path).run()

    assert summary.stop_reason == "completed"
    assert statement(tmp_path / "site-0").events[0].steps == 2 * 20


def test_nothing_but_the_noised_update_depends_on_the_records(tmp_path):
    """Two sites whose records and exact counts differ say the same things, tensors apart."""
    said = []
    for name, records in (("a", blobs(301, seed=1)), ("b", blobs(304, seed=2))):
        federation = Federation(make_job(tmp_path, privacy=PRIVATE, federation=ALONE), [records], tmp_path / name)
        hello, answers = federation.sites["site-0"].hello(), []
        federation.link = lambda site, request, f=federation, a=answers: a.append(f.deliver(site, request)) or a[-1]
        federation.run()
        hello.state_id = ""
        for answer in answers:
            answer.envelope.id = answer.envelope.reply.receipt = ""  # a receipt hashes what the coordinator sent
        said.append([hello, *[(answer.envelope, answer.layout) for answer in answers]])

    assert said[0] == said[1]
    assert said[0][0].rows == 300


def test_the_ledger_is_charged_before_the_first_word_of_a_round_leaves(tmp_path):
    job = make_job(tmp_path, training={"rounds": 3, "local_steps": 2}, privacy=PRIVATE, aggregation=MASKED)
    federation, charged = Federation(job, blob_sites(50, 50, 50), tmp_path), []

    def link(name, request):
        answer = federation.deliver(name, request)
        if name == "site-0" and phase_of(request) == (federation.round, 0):
            charged.append(statement(tmp_path / name).events[0].steps)
        return answer

    federation.link = link
    federation.run()
    assert charged == [2, 4, 6]


def test_a_record_that_the_model_cannot_take_is_found_before_joining(tmp_path):
    code = "def build(): return nn.Sequential(nn.Embedding(5, 3), nn.Flatten())"
    job = make_job(
        tmp_path, code, model={"factory": "own.py:build"}, data={"shape": [1]}, privacy=PRIVATE, federation=ALONE
    )
    tokens = torch.zeros(600, 1, dtype=torch.long)
    tokens[555] = 5
    with pytest.raises(InputError, match=r"records of site-0 failed.*index out of range"):
        Federation(job, [TensorRecords(tokens, tokens[:, 0] % 3)], tmp_path)
