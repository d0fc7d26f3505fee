import numpy as np
import pytest
import torch
from scipy import stats

from support.audits import audit, simulate
from support.commands import tabir
from support.jobs import MASKED, PRIVATE, save, write_job
from tabir_audit.membership.attacks import View, lira, rmia
from tabir_audit.membership.shadows import Shadow
from tabir_audit.queries import Answers
from tabir_core.data.records import TensorRecords

OVERFITTING = {
    "model": {"factory": "mlp", "args": {"depth": 1}},
    "data": {"shape": [30]},
    "training": {"rounds": 1, "local_epochs": 20, "optimizer": "adam", "learning_rate": 0.01},
    "federation": {"sites": 1},
}


def write(path, rows, seed, signal=1.5):
    """Classes that overlap, so that some records are hard, and must be learnt by heart."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (rows,), generator=generator)
    return save(
        path, TensorRecords(signal * torch.eye(3, 30)[labels] + torch.randn(rows, 30, generator=generator), labels)
    )


@pytest.fixture
def files(tmp_path):
    sizes = {"members": 300, "others": 300, "more": 300, "population": 600}
    return {name: write(tmp_path / f"{name}.npz", rows, seed) for seed, (name, rows) in enumerate(sizes.items())}


def infer(run, members, others, population):
    return audit(
        "membership", run, "--members", members, "--non-members", others, "--population", population, "--shadows", 6
    )


def test_calibrated_attacks_beat_the_loss_on_an_overfitted_model_and_not_among_non_members(tmp_path, files):
    run = simulate(write_job(tmp_path, **OVERFITTING), files["members"])
    found = infer(run, files["members"], files["others"], files["population"])
    auc = {name: figures["auc"] for name, figures in found["attacks"].items()}
    chance = infer(run, files["more"], files["others"], files["population"])

    assert found["verdict"] == "leaks"
    assert min(auc["lira"], auc["rmia"]) > auc["loss"] + 0.04
    assert auc["shadow"] > 0.6
    assert found["details"]["most_exposed"][0]["non_members_as_high"] <= 1
    assert chance["verdict"] == "no leak found"
    assert all(abs(figures["auc"] - 0.5) < 0.07 for figures in chance["attacks"].values())


def test_under_dp_no_leak_is_found(tmp_path, files):
    job = write_job(tmp_path, data={"shape": [30]}, privacy=PRIVATE | {"epsilon": 0.5}, aggregation=MASKED)
    found = infer(simulate(job, files["members"]), files["members"], files["others"], files["population"])

    assert all(figures["auc"] < 0.63 for figures in found["attacks"].values())
    assert "No attack can pass the dashed line" in found["page"]


def test_non_members_from_another_population_make_it_inconclusive(tmp_path, files):
    run = simulate(write_job(tmp_path, **OVERFITTING), files["members"])
    found = infer(run, files["members"], write(tmp_path / "harder.npz", 300, 9, signal=0), files["population"])

    assert found["verdict"] == "inconclusive"
    assert "differ in some other way" in found["page"]


def test_files_that_overlap_are_refused_and_swapped_or_tiny_ones_are_no_pass(tmp_path, files):
    run = simulate(write_job(tmp_path, **OVERFITTING), files["members"])
    options = ["--members", files["members"], "--non-members", files["members"], "--population", files["population"]]
    same = tabir("audit", "membership", run, *options, "--out", tmp_path / "audit")
    swapped = infer(run, files["others"], files["members"], files["population"])
    tiny = infer(run, *(write(tmp_path / f"{seed}.npz", 20, seed) for seed in (7, 8)), files["population"])

    assert (same.status, "300 records of --non-members are in --members" in same.err) == (2, True)
    assert (swapped["verdict"], "not swapped" in swapped["page"]) == ("inconclusive", True)
    assert (tiny["verdict"], "not ruled out" in tiny["page"]) == ("inconclusive", True)


def test_too_small_a_population_is_refused(tmp_path, files):
    run = simulate(write_job(tmp_path, data={"shape": [30]}), files["members"])
    options = ["--members", files["members"], "--non-members", files["others"], "--out", tmp_path / "audit"]
    result = tabir("audit", "membership", run, *options, "--population", write(tmp_path / "few.npz", 2, 0))

    assert (result.status, "at least 6 in --population" in result.err) == (2, True)


def answers(chances):
    return Answers(-np.log(chances), np.zeros((len(chances), 0)))


def test_lira_and_rmia_follow_their_papers():
    rng = np.random.default_rng(0)
    x, z, held = (
        rng.uniform(0.1, 0.9, (1001, 5)),
        rng.uniform(0.1, 0.9, (1001, 40)),
        rng.permuted(np.tile(np.arange(1000) < 500, (5, 1)), axis=1).T,
    )
    shadows = [Shadow(*each) for each in zip(held, map(answers, x[1:]), map(answers, z[1:]), strict=True)]
    view, logits = View(answers(x[0]), answers(z[0])), np.log(x / (1 - x))

    def ratio(at):
        inside, outside = logits[1:, at][held[:, at]], logits[1:, at][~held[:, at]]
        deviation = np.sqrt((inside.var() + outside.var()) / 2)
        return stats.norm.logpdf(logits[0, at], inside.mean(), deviation) - stats.norm.logpdf(
            logits[0, at], outside.mean(), deviation
        )

    beaten = [sum(x[0, i] / x[1:, i].mean() > z[0, j] / z[1:, j].mean() for j in range(40)) for i in range(5)]
    assert lira(shadows)(view) == pytest.approx([ratio(at) for at in range(5)], rel=0.01)
    assert np.floor(rmia(shadows)(view) * 41).tolist() == beaten
