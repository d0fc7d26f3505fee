"""Whole runs under ckks."""

import json
import sys

import pandas as pd
import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from support.audits import DIGITS, audit, digits, simulate
from support.commands import free_port, tabir
from support.federation import Federation, identity, phase_of, train
from support.jobs import PRIVATE, blob_sites, blobs, make_job, save, write_job
from support.loopback import Loopback
from support.patients import started, visits, write
from tabir_core.network.message import Message
from tabir_server.captures import Captures

CKKS = {"method": "ckks"}
PARTITIONS = blob_sites(20, 30, 50, 70)
FOUR = {"sites": 4, "quorum": 3}
DECRYPT = (None, 2)


def jobs(folder, **tables):
    """Under ckks, and plain."""
    return make_job(folder / "ckks", aggregation=CKKS, **tables), make_job(folder / "plain", **tables)


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedadam"])
def test_over_grpc_it_gives_the_plain_model(tmp_path, strategy):
    encrypted, plain = jobs(tmp_path, model={"factory": "mlp"}, strategy={"name": strategy}, federation=FOUR)
    with Loopback(encrypted, tmp_path).serving() as loopback:
        sites = loopback.start_all(PARTITIONS)
        summary = loopback.run()

    assert [site.result(30) for site in sites] == [summary] * 4
    assert_close(loopback.model(), train(plain, PARTITIONS, tmp_path / "plain").model(), atol=1e-5, rtol=0)


def test_a_run_survives_the_loss_of_decrypting_sites_and_restarts_of_either_side(tmp_path):
    encrypted, plain = jobs(tmp_path, strategy={"name": "scaffold"}, training={"rounds": 3}, federation=FOUR)
    federation, asked = Federation(encrypted, PARTITIONS, tmp_path), []

    def link(name, request):
        if phase_of(request) == DECRYPT:
            asked.append(federation.round)
            if len(asked) == 1:
                return None
            if len(asked) == 2:
                federation.restart_site(name)
            if len(asked) == 4:
                raise KeyboardInterrupt
        return federation.deliver(name, request)

    federation.link = link
    with pytest.raises(KeyboardInterrupt):
        federation.run()
    federation.restart_coordinator()
    federation.run()

    assert asked == [1, 1, 1, 2, 2, 3]
    assert [(len(record["sites"]), record["attempts"]) for record in federation.rounds()] == [(4, 1)] * 3
    assert_close(federation.model(), train(plain, PARTITIONS, tmp_path / "plain").model(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "spoil",
    [lambda own: own.repeat(9, 1, 1, 1), lambda own: own[..., :9], lambda own: -own],
    ids=["long", "short", "sign"],
)
def test_a_site_that_uploads_something_else_is_dropped(tmp_path, spoil):
    encrypted, plain = jobs(tmp_path, federation=FOUR, training={"rounds": 1})
    with Loopback(encrypted, tmp_path).serving() as loopback:
        faulty = loopback.site("site-3", PARTITIONS[3])
        answer = faulty.answer

        def spoilt(request):
            reply = answer(request)
            return Message(reply.envelope, {"0": spoil(reply.tensors["0"])}) if "0" in reply.tensors else reply

        faulty.answer = spoilt
        sites = [*loopback.start_all(PARTITIONS[:3]), loopback.start(faulty)]
        loopback.run()
    without = Federation(plain, PARTITIONS, tmp_path / "plain")
    without.absent = {"site-3"}
    without.run()

    assert all(site.result(30) for site in sites)
    assert_close(loopback.model(), without.model(), atol=1e-6, rtol=0)


def test_a_private_simulation_on_workers_makes_its_own_key_and_reports_what_it_assumed(tmp_path):
    job, data = write_job(tmp_path, aggregation=CKKS, privacy=PRIVATE), save(tmp_path / "data.npz", blobs(600))
    run = simulate(
        job,
        data,
        "--workers",
        2,
        "--capture",
        "--max-epsilon",
        5,
        "--site-test",
        save(tmp_path / "held.npz", blobs(90, 1)),
    )
    summary, page = json.loads((run / "summary.json").read_text()), (run / "report.html").read_text()

    assert (summary["aggregation"], len(summary["site_scores"]["sites"])) == ("ckks", 3)
    assert Captures(run)[1].mean and not Captures(run)[1].singles
    assert "The coordinator followed the protocol" in page and "of the sites sided" not in page
    assert "coordinator follows the protocol" in tabir("check", job, "--data", data).out
    assert not list(run.rglob("shared.key"))


def test_two_client_processes_are_enough(tmp_path):
    data, models = save(tmp_path / "data.npz", blobs(40)), []
    for job, transport in zip(jobs(tmp_path, federation={"sites": 2}), ["grpc", "memory"], strict=True):
        result = tabir("simulate", job.path, "--data", data, "--transport", transport, "--out", tmp_path / transport)
        assert result.status == 0, result.err
        models.append(load_file(tmp_path / transport / "model.safetensors"))

    assert_close(*models, atol=1e-6, rtol=0)


def test_tables_are_counted_exactly_and_synthesized(tmp_path):
    job = started(tmp_path, data := write(tmp_path / "visits.csv", table := visits(300)))
    common = '[data]\nschema = "schema.toml"\n[federation]\nsites = 3\n[aggregation]\nmethod = "ckks"\n'
    job.write_text(f'task = "statistics"\n{common}[privacy]\nmode = "off"\n')
    wards = json.loads((simulate(job, data) / "statistics.json").read_text())["columns"]["ward"]["histogram"]
    job.write_text(f'task = "synthesize"\n{common}[synthesis]\nrounds = 2\nrows = 50\n')
    result = tabir("simulate", job, "--data", data, "--workers", 1, "--out", tmp_path / "made")

    assert {each["label"]: each["value"] for each in wards} == table["ward"].value_counts().to_dict()
    assert (result.status, len(pd.read_csv(tmp_path / "made/synthetic.csv"))) == (0, 50)


def test_the_audit_of_defences_attacks_the_encrypted_sum(tmp_path):
    job = write_job(tmp_path, data=DIGITS, aggregation=CKKS)
    found = audit(
        "defences", job, "--data", save(tmp_path / "all.npz", digits(0, 90)), "--iterations", 2, "--restarts", 1
    )

    assert (list(found["attacks"]), found["details"]["job"]) == (["undefended", "ckks", "dp", "both"], "ckks")
    assert "Encryption alone" in found["page"] and "Masking" not in found["page"]


@pytest.mark.parametrize(
    ("tables", "fix"),
    [
        ({"privacy": {"mode": "shared"}}, 'needs aggregation.method = "masked"'),
        ({"strategy": {"name": "median"}}, 'Set aggregation.method = "plain"'),
        ({"federation": {"quorum": 1}}, "needs at least 2 sites in a sum"),
    ],
)
def test_what_it_cannot_protect_is_refused_at_start_up(tmp_path, tables, fix):
    job, data = write_job(tmp_path, aggregation=CKKS, **tables), save(tmp_path / "data.npz", blobs(30))
    result = tabir("simulate", job, "--data", data, "--out", tmp_path / "run")

    assert (result.status, fix in result.err, (tmp_path / "run").exists()) == (2, True, False)


def test_without_tenseal_a_site_is_told_what_to_install_and_a_finished_run_still_opens(tmp_path, monkeypatch):
    job, data = write_job(tmp_path, aggregation=CKKS), save(tmp_path / "data.npz", blobs(30))
    run = simulate(job, data)
    monkeypatch.setitem(sys.modules, "tenseal.sealapi", None)
    identity("site-0").save(tmp_path / "own")
    client = ["client", job, "--server", f"127.0.0.1:{free_port()}"]
    client += ["--identity", tmp_path / "own", "--state", tmp_path / "state"]

    for command in (["check", job], ["simulate", job, "--out", tmp_path / "again"], client):
        result = tabir(*command, "--data", data)
        assert (result.status, 'pip install "tabir[ckks]"' in result.err) == (2, True)
    assert tabir("predict", run, data, "--out", tmp_path / "predicted.csv").status == 0


def test_a_compose_project_builds_the_extra_into_the_sites_image_alone(tmp_path):
    job, data = write_job(tmp_path, aggregation=CKKS), save(tmp_path / "data.npz", blobs(30))
    assert tabir("compose", job, "--data", data, "--out", tmp_path / "project").status == 0
    services = yaml.safe_load((tmp_path / "project/docker-compose.yml").read_text())["services"]

    assert (services["site-2"]["image"], services["coordinator"]["image"]) == ("tabir-client-ckks", "tabir-server")
    assert services["site-0-gpu"]["build"]["args"] == {"TORCH": "cuda", "EXTRAS": "ckks"}
