import json
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tabir
from support.audits import EXAMPLES, digits
from support.commands import tabir as command
from support.federation import Federation
from support.jobs import BASE, blob_sites, blobs, make_job, save
from support.models import tiny_pretrained
from tabir_strategies import STRATEGIES

FedNova = runpy.run_path(str(EXAMPLES / "custom_strategy/fednova.py"))["FedNova"]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_fednova_follows_its_paper(momentum):
    # Copies of one record, so that the order of batches does not matter: one step at one site, and four at another.
    sites, start = (
        [
            tuple(part.repeat_interleave(rows, 0) for part in (r.inputs, r.targets))
            for rows, r in zip((8, 32, 16), blob_sites(1, 1, 1), strict=True)
        ],
        nn.Linear(4, 3, bias=False),
    )
    changes = {"training.rounds": 1, "training.batch_size": 8, "training.momentum": momentum}
    found = tabir.simulate(BASE, sites, model=start, strategy=FedNova(momentum), overrides=changes).model
    effective, direction = 0, 0
    for x, y in sites:
        weight = start.weight.detach().clone().requires_grad_()
        optimizer, steps = torch.optim.SGD([weight], 0.1, momentum), len(y) // 8
        for _ in range(steps):
            optimizer.zero_grad()
            functional.cross_entropy(x @ weight.T, y).backward()
            optimizer.step()
        length = sum(momentum**age for step in range(steps) for age in range(step + 1))
        effective, direction = (
            effective + len(y) / 56 * length,
            direction + len(y) / 56 * (weight - start.weight) / length,
        )

    assert_close(found.weight, start.weight + effective * direction)


def test_fednova_runs_as_it_is_over_grpc_with_dp_and_masking(tmp_path):
    data, test = save(tmp_path / "all.npz", digits(0, 1500)), save(tmp_path / "test.npz", digits(1500, 1797))
    options = [
        "--data",
        data,
        "--test",
        test,
        "--split",
        "dirichlet:2",
        "--transport",
        "grpc",
        "--out",
        tmp_path / "run",
    ]
    assert command("simulate", EXAMPLES / "custom_strategy/job.toml", *options).status == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())

    assert (summary["privacy"]["mode"], summary["aggregation"]) == ("local", "masked")
    assert summary["metrics"]["accuracy"] > 0.7


@pytest.mark.parametrize("strategy", [FedNova(), STRATEGIES["scaffold"](), STRATEGIES["median"]()], ids=type)
def test_sound_strategies_pass_the_check(strategy):
    assert len(tabir.testing.check_strategy(strategy)) == 4 - strategy.needs_single_updates


class Forgetful(tabir.Strategy):
    velocity = 0

    def apply(self, weights, state, aggregate):
        self.velocity = aggregate.mean["delta"] + self.velocity * 0.9
        return weights + self.velocity, state


class Telepathic(tabir.Strategy):
    rate = 1.0

    def apply(self, weights, state, aggregate):
        self.rate = 1 / (1 + aggregate.round)
        return super().apply(weights, state, aggregate)

    def correct(self, gradient, weights, local):
        return gradient * self.rate


class Random(tabir.Strategy):
    def apply(self, weights, state, aggregate):
        return weights + aggregate.mean["delta"] * np.random.default_rng().random(), state


class Fickle(tabir.Strategy):
    def contribute(self, local, result):
        return super().contribute(local, result)[0] | {f"extra{local.round}": local.start}, {}


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Forgetful, "not on self"),
        (Telepathic, "not on self"),
        (Random, "same model twice"),
        (Fickle, "same names, shapes"),
    ],
)
def test_the_check_names_what_is_wrong(strategy, message):
    with pytest.raises(AssertionError, match=message):
        tabir.testing.check_strategy(strategy())


@pytest.mark.parametrize("sites", [4, 5, 10])
def test_the_median_and_the_trimmed_mean_are_scipys(sites):
    updates = torch.randn(sites, 7, generator=torch.Generator().manual_seed(0))
    singles = {str(at): (at + 1, {"delta": tabir.Tensors(w=update)}) for at, update in enumerate(updates)}

    def moved(strategy):
        return strategy.apply(tabir.Tensors(w=torch.zeros(7)), {}, tabir.Aggregate(1, {}, 1, 1, singles))[0][
            "w"
        ].numpy()

    assert moved(STRATEGIES["median"]()) == pytest.approx(np.median(updates, 0), abs=1e-6)
    assert moved(STRATEGIES["trimmed_mean"]()) == pytest.approx(
        stats.trim_mean(updates, 0.25 if sites == 4 else 0.2), abs=1e-6
    )


@pytest.mark.parametrize(("strategy", "survives"), [("fedavg", False), ("median", True), ("trimmed_mean", True)])
def test_one_poisoned_site_of_five(tmp_path, strategy, survives):
    code, model = (
        "def build():\n    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))",
        {"factory": "own.py:build"},
    )
    job = make_job(
        tmp_path, code, model=model, strategy={"name": strategy}, federation={"sites": 5}, training={"rounds": 15}
    )
    federation = Federation(job, blob_sites(*[100] * 5), tmp_path, test=blobs(300, seed=9))

    def poison(name, request):
        answer = federation.deliver(name, request)
        for tensor in answer.tensors.values() if name == "site-0" else ():
            tensor *= -20 if tensor.dtype == torch.float32 else 20
        return answer

    federation.link = poison
    accuracy = federation.run().metrics["accuracy"]

    assert accuracy > 0.95 if survives else accuracy < 0.4


def test_lora_trains_privately_and_sends_only_the_adapters(tmp_path, monkeypatch, caplog):
    tiny_pretrained(tmp_path, monkeypatch)
    changes = {
        "model.args.pretrained": str(tmp_path / "tiny"),
        "training.rounds": 2,
        "training.local_steps": 2,
        "aggregation.method": "plain",
    }
    result = tabir.simulate(EXAMPLES / "lora/job.toml", tmp_path / "reviews.csv", overrides=changes, device="cpu")
    base, state = load_file(tmp_path / "tiny/model.safetensors"), result.model.state_dict()

    assert result.history[0].bytes_received == 3 * 4 * (2 * 2 * 4 * 16 + 2 * 16 + 2)
    assert all(tensor.any() for name, tensor in state.items() if "lora_B" in name)
    assert all(
        torch.equal(tensor, state[f"encoder.base_model.model.{name}"])
        for name, tensor in base.items()
        if "embeddings" in name
    )
    assert "one record at a time" not in caplog.text
