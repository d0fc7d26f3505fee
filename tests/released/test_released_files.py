"""What released versions stored still opens, and what they left half done still finishes. `make.py` wrote the files."""

import json
import math
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.commands import tabir
from tabir_core.errors import ProtocolError
from tabir_core.job.job import Job
from tabir_core.network.identity import Identity
from tabir_core.summary import Summary
from tabir_server.captures import Captures
from tabir_tasks.registry import builder_for

RELEASES = ("c7c5019", "096f80b")
SIMULATE = "simulate arrays.toml --data train.npz --test test.npz --workers 1"
every_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def release():
    return RELEASES[-1]


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run(command):
    result = tabir(*command.split())
    assert result.status == 0, result.err
    return result.out


def read(path):
    return json.loads(Path(path).read_text())


def budget(state):
    return json.loads(run(f"budget {state} --json"))


def test_every_job_keeps_its_digest():
    digests = read("digests.json")
    assert len(set(digests.values())) == 14
    for job, digest in digests.items():
        file, *overrides = job.split()
        assert builder_for(Job.load(Path(file), overrides)).agreement.digest == digest, job


@every_release
@pytest.mark.parametrize("folder", ["finished", "deployed"])
def test_a_finished_run_gives_its_report_and_status(folder):
    run(f"report {folder}")
    assert f"{read(f'{folder}/summary.json')['privacy']['epsilon']:.2f}" in Path(folder, "report.html").read_text()
    assert "Ended after round 4" in run(f"status {folder}")


@every_release
def test_a_finished_run_predicts_as_its_weights_do_and_stays_as_it_is_when_run_again():
    weights, summary = load_file("finished/model.safetensors"), read("finished/summary.json")
    run("predict finished test.npz --out new.csv")
    logits = np.load("test.npz")["x"] @ weights["1.weight"].numpy().T + weights["1.bias"].numpy()
    assert np.loadtxt("new.csv", delimiter=",", skiprows=1)[:, 0].tolist() == logits.argmax(1).tolist()

    run(f"{SIMULATE} --out finished")
    assert_close(load_file("finished/model.safetensors"), weights, rtol=0, atol=0)
    again = read("finished/summary.json")
    assert [again[key] for key in ("run", "job_digest", "sites")] == [
        summary["run"],
        summary["job_digest"],
        summary["sites"],
    ]
    assert again["privacy"]["epsilon"] == pytest.approx(summary["privacy"]["epsilon"])


@every_release
def test_a_half_done_private_run_finishes_and_does_not_pay_twice_for_its_open_round():
    sites = read("half-done/summary.json")["sites"]
    run(f"{SIMULATE} --split dirichlet:1 --out half-done")
    summary = read("half-done/summary.json")
    assert (summary["stop_reason"], summary["rounds_completed"], summary["sites"]) == ("completed", 4, sites)
    assert [budget(f"half-done/sites/{site}")["jobs"][0]["steps"] for site in sites] == [8, 8, 8]


@every_release
def test_a_half_done_run_of_many_small_sites_finishes():
    sites = read("half-done-large/summary.json")["sites"]
    run(f"{SIMULATE} --set federation.sites=101 --set federation.cohort=3 --out half-done-large")
    summary = read("half-done-large/summary.json")
    assert (summary["rounds_completed"], summary["sites"]) == (4, sites)


@every_release
def test_a_half_done_exact_run_ends_with_the_model_that_the_release_reached_unbroken():
    run(f"{SIMULATE} --set privacy.mode=off --set strategy.name=scaffold --split dirichlet:1 --out half-done-exact")
    assert_close(load_file("half-done-exact/model.safetensors"), load_file("unbroken.safetensors"))


@every_release
def test_every_ledger_keeps_its_jobs_and_its_cap():
    for state, before in read("budgets.json").items():
        now = budget(state)
        assert (now["max_epsilon"], now["delta"]) == (before["max_epsilon"], before["delta"]), state
        for job, was in zip(now["jobs"], before["jobs"], strict=True):
            assert (job["epsilon"] or math.inf) == pytest.approx(was.pop("epsilon") or math.inf, rel=1e-3), state
            assert {key: job[key] for key in was} == was, state
        if not before.get("held_out"):
            assert (now["epsilon"] or math.inf) == pytest.approx(before["epsilon"] or math.inf, rel=1e-3), state


@every_release
def test_certificates_still_name_their_parties_and_the_authority_still_signs():
    server = Identity.load(Path("certs/server"), "server")
    run("certs issue certs --site east")
    for site in ("north", "east"):
        assert server.verify_site(Identity.load(Path("certs/sites", site), "site").chain_der).name == site
    (revoked,) = Path("certs/former").iterdir()
    with pytest.raises(ProtocolError, match="revoked"):
        server.verify_site(Identity.load(revoked, "site").chain_der)


def test_generators_draw_what_they_drew():
    run("sample marginals --rows 20 --seed 1 --out new.csv")
    assert Path("new.csv").read_text() == Path("sample.csv").read_text()
    run("sample gan --rows 6 --out new.npz")
    assert np.load("new.npz")["x"].shape == (6, 8, 8)


def test_a_half_done_generator_finishes_and_pays_once():
    run("synthesize north.csv --schema schema.toml --state half-ledger --save half-marginals --out new.csv")
    assert [(job["steps"], job["planned_steps"]) for job in budget("half-ledger")["jobs"]] == [(20, 20)]
    run("sample half-marginals --rows 5 --out more.csv")


def test_a_capture_holds_the_step_that_its_run_took():
    capture, model = Captures(Path("captured"))[1], load_file("captured/model.safetensors")
    assert_close(capture.broadcast["weights/1.bias"] + capture.mean["strategy/delta/1.bias"], model["1.bias"])


def test_a_released_site_whose_ids_prove_its_files_apart_gets_its_total_back_when_it_next_starts(monkeypatch):
    before = read("budgets.json")["north"]
    assert budget("north")["epsilon"] == pytest.approx(before["epsilon_of_both"], rel=1e-3)  # it kept no ids

    monkeypatch.setattr("tabir_client.connection.Connection.work", lambda _: Summary.read(Path("north")))
    options = "--identity certs/sites/north --data north.csv --test north-test.csv --state north"
    run(f"client pair.toml --server 127.0.0.1:1 {options}")
    assert budget("north")["epsilon"] == pytest.approx(before["epsilon"], abs=0.02)


def test_a_released_ledger_of_people_takes_the_name_of_the_next_jobs_unit():
    command = "statistics north.csv --schema schema.toml --epsilon 0.5 --state ledger --out new.json"
    assert "counts privacy for each person, and this job for each row" in tabir(*command.split()).err
    run(f"{command} --unit patient")
    assert (budget("ledger")["unit"], len(budget("ledger")["jobs"])) == ("patient", 3)
