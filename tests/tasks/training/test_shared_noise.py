"""Noise cannot be seeded, so each statistical check here fails by chance less than once in a million runs."""

import json
import math
import shutil

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from support.accountant import independent_epsilon
from support.commands import tabir
from support.federation import Federation, phase_of, train
from support.jobs import MASKED, blob_sites, make_job
from tabir_client.statement import statement
from tabir_client.updates import LostStateError
from tabir_core.aggregation.masked import Masked
from tabir_core.data.records import TensorRecords
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.privacy.mechanism import NoiseMechanism

PARTITIONS = blob_sites(23, 71, 134, 205)
# No record moves `idle`, so whatever does is noise.
IDLE = """
def build():
    model = nn.Linear(4, 3)
    model.idle = nn.Parameter(torch.zeros(200_000))
    return model
"""


def shared_job(folder, code=None, privacy=None, **tables):
    tables = {"federation": {"sites": 4}, "aggregation": MASKED} | tables
    return make_job(folder, code, privacy={"mode": "shared"} | (privacy or {}), **tables)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(NoiseMechanism, "_add_noise", lambda self, flat, deviation: None)


@pytest.mark.parametrize(("sites", "quorum", "colluders"), [(4, 3, 1), (10, None, 1), (10, 8, 3), (5, 3, 0)])
@pytest.mark.parametrize("dropped", ["the most", "none"])
def test_the_noise_left_in_the_sum_is_never_less_than_the_ledger_claims(
    tmp_path, monkeypatch, sites, quorum, colluders, dropped
):
    job = shared_job(
        tmp_path,
        IDLE,
        {"colluders": colluders, "clip": 0.3, "sample_rate": 0.2},
        model={"factory": "own.py:build"},
        federation={"sites": sites, "quorum": quorum},
        training={"rounds": 1, "learning_rate": 1.0},
    )
    federation, own_noise = Federation(job, blob_sites(*range(10, 10 + 40 * sites, 40)), tmp_path), {}
    survivors = list(federation.sites)[: job.settings.quorum if dropped == "the most" else sites]
    protect = Masked.protect

    def confiding(method, attempt, contribution, weight):
        own_noise[attempt.identity.name] = contribution["idle"].double()
        return protect(method, attempt, contribution, weight)

    monkeypatch.setattr(Masked, "protect", confiding)
    federation.link = lambda n, r: None if n not in survivors and phase_of(r) == (None, 2) else federation.deliver(n, r)
    summary = federation.run()
    revealed = -federation.model()["idle"].double() * 0.2 * sum(summary.sites[name] for name in survivors)
    left = revealed - sum(own_noise[name] for name in survivors[:colluders])
    (claim,) = statement(tmp_path / survivors[-1]).events

    honest, fewest = len(survivors) - colluders, job.settings.quorum - colluders
    assert federation.rounds()[0]["sites"] == survivors
    assert float(left.std()) == pytest.approx(claim.noise_multiplier * 0.3 * math.sqrt(honest / fewest), rel=0.01)
    assert stats.normaltest(left.numpy()).pvalue > 1e-8


@pytest.mark.parametrize(
    ("training", "kind"),
    [
        ({"momentum": 0.9, "weight_decay": 0.01}, torch.optim.SGD),
        ({"optimizer": "adam", "weight_decay": 0.01}, torch.optim.Adam),
        ({"optimizer": "adamw", "weight_decay": 0.1}, torch.optim.AdamW),
    ],
)
def test_without_its_noise_it_is_central_clipped_descent_even_across_a_restart(tmp_path, no_noise, training, kind):
    job = shared_job(tmp_path, None, {"sample_rate": 1.0, "clip": 0.5}, training={"rounds": 4} | training)
    federation, model = (
        Federation(job, PARTITIONS, tmp_path),
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3)),
    )
    model.load_state_dict(federation.committed()["weights"])
    with pytest.raises(ZeroDivisionError):
        federation.run(lambda record: 1 / (record.round - 2))
    federation.restart_coordinator()
    federation.run()

    central = kind(model.parameters(), 0.1, **{key: value for key, value in training.items() if key != "optimizer"})
    for _ in range(4):
        total = [torch.zeros_like(parameter) for parameter in model.parameters()]
        for x, y in (
            pair for partition in PARTITIONS for pair in zip(partition.inputs, partition.targets, strict=True)
        ):
            gradient = torch.autograd.grad(
                torch.nn.functional.cross_entropy(model(x[None]), y[None]), model.parameters()
            )
            norm = math.hypot(*(part.norm() for part in gradient))
            total = [so_far + part * min(1, 0.5 / norm) for so_far, part in zip(total, gradient, strict=True)]
        for parameter, summed in zip(model.parameters(), total, strict=True):
            parameter.grad = summed / (20 + 70 + 130 + 200)  # the public counts
        central.step()
    assert_close(federation.model(), dict(model.state_dict()), atol=1e-5, rtol=0)


def test_a_server_optimiser_takes_the_step_as_its_update(tmp_path, no_noise):
    def model(name, **tables):
        tables["training"] = {"rounds": 4} | tables.get("training", {})
        return train(
            shared_job(tmp_path / name, None, {"sample_rate": 1.0}, **tables), PARTITIONS, tmp_path / name
        ).model()

    assert_close(model("a", strategy={"name": "fedavgm"}), model("b", training={"momentum": 0.9}))


def test_no_record_can_make_a_sum_too_large_to_mask(tmp_path):
    alike = [TensorRecords(torch.full((3000, 4), 1e12), torch.ones(3000, dtype=torch.int64)) for _ in range(4)]
    job = shared_job(tmp_path, None, {"sample_rate": 1.0, "clip": 1e6, "epsilon": 0.05}, training={"rounds": 1})

    assert len(train(job, alike, tmp_path).rounds()[0]["sites"]) == 4


def failing_attempts(federation, count):
    """The masked words of every site arrive, and then nobody signs."""
    attempts = []

    def link(name, request):
        if name == "site-0" and request.envelope.HasField("open"):
            attempts.append(request.envelope.open.round)
        return None if phase_of(request) == (None, 3) and len(attempts) <= count else federation.deliver(name, request)

    federation.link = link


@pytest.mark.parametrize(
    ("failures", "ending", "rounds"), [(0, "completed", 21), (2, "completed", 21), (3, "budget", 20)]
)
def test_every_attempt_is_fresh_and_charged_and_the_spare_ones_are_a_twentieth(
    tmp_path, monkeypatch, failures, ending, rounds
):
    federation = Federation(shared_job(tmp_path, training={"rounds": 21}), PARTITIONS, tmp_path)
    masked, protect = set(), Masked.protect
    monkeypatch.setattr(
        Masked, "protect", lambda *a: masked.add(tuple(a[2]["1.weight"].flatten().tolist())) or protect(*a)
    )
    failing_attempts(federation, failures)
    if (summary := federation.run()).stop_reason == "quorum":
        assert failures >= 2  # after which it waits for its operator
        federation.restart_coordinator()
        summary = federation.run()
    claim = json.loads(tabir("budget", tmp_path / "site-0", "--json").out)

    assert (summary.stop_reason, summary.rounds_completed) == (ending, rounds)
    assert claim["events"][0]["steps"] == rounds + failures == len(masked) / 4
    assert summary.privacy.epsilon == claim["epsilon"] <= 3
    assert claim["epsilon"] == pytest.approx(independent_epsilon(claim["events"], claim["delta"]), abs=0.03)
    assert claim["events"][0]["assumption"] == "at most 1 of the sites in any sum over 3 side with the coordinator"


def test_noise_and_rate_come_from_the_job_alone_and_a_small_cohort_earns_nothing(tmp_path):
    partitions = blob_sites(5, 50, 500, 900, 2000)
    train(shared_job(tmp_path / "all", federation={"sites": 5}, training={"rounds": 12}), partitions, tmp_path / "all")
    some = train(
        shared_job(tmp_path, federation={"sites": 5, "cohort": 4}, training={"rounds": 12}), partitions, tmp_path
    )
    claims = {folder: statement(folder).events[0] for folder in tmp_path.glob("**/site-?")}

    assert len(claims) == 10
    assert len({(claim.noise_multiplier, claim.sample_rate) for claim in claims.values()}) == 1
    assert claims[tmp_path / "site-0"].steps == sum("site-0" in record["sites"] for record in some.rounds())


def test_a_site_cannot_rejoin_with_a_new_ledger(tmp_path):
    federation = Federation(shared_job(tmp_path), PARTITIONS, tmp_path)

    def lose_state(record):
        shutil.rmtree(tmp_path / "site-1")
        federation.restart_site("site-1")

    with pytest.raises(LostStateError):
        federation.run(lose_state)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"aggregation": {"method": "plain"}}, 'needs aggregation.method = "masked"'),
        ({"aggregation": {"method": "own.py:Mine"}}, 'needs aggregation.method = "masked"'),
        ({"training": {"local_steps": 2}}, "remove training.local_steps"),
        ({"training": {"local_epochs": 1}}, "remove training.local_steps"),
        ({"strategy": {"name": "fedprox"}}, "fedprox corrects the sites' gradients"),
        ({"strategy": {"name": "scaffold"}}, "scaffold keeps state at the sites"),
    ],
)
def test_what_it_cannot_be_combined_with(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        Federation(shared_job(tmp_path, **tables), PARTITIONS, tmp_path)


def test_a_key_of_the_other_mode_is_pointed_out_and_is_no_term(tmp_path):
    plain, with_key = shared_job(tmp_path / "a"), shared_job(tmp_path / "b", training={"batch_size": 7})
    (tmp_path / "kept.toml").write_text(with_key.files()["job.toml"])
    digests = {Federation(job, PARTITIONS, job.path.parent).training.agreement.digest for job in (plain, with_key)}

    assert (plain.ignored_keys(), with_key.ignored_keys(), len(digests)) == ([], ["training.batch_size"], 1)
    assert Job.load(tmp_path / "kept.toml").ignored_keys() == []
