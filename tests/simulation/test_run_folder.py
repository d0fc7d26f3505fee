"""A private simulation's run folder is safe to hand on, and its one epsilon covers all that is in it."""

import json
import re
import shutil
import stat
import tomllib

import pytest
import torch

from support.accountant import independent_epsilon
from support.commands import tabir
from support.jobs import PRIVATE, blobs, save, write_job
from support.patients import started, visits, write
from tabir_core.data.records import Subset, TensorRecords
from tabir_ingest.comparing import overlap

UNDECLARED = {"shape": None, "classes": None}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(job, *options, out="run"):
    result = tabir("simulate", job, "--workers", 1, "--out", out, *options)
    assert result.status == 0, result.err
    return json.loads((job.parent / out / "summary.json").read_text()), result


def budget(site):
    return json.loads(tabir("budget", f"run/sites/{site}", "--json").out)


def epsilon_tile(run):
    return float(re.search(r"<b>([\d.]+)</b>Epsilon spent", (run / "report.html").read_text())[1])


def with_an_outlier():
    records = blobs(300)
    records.inputs[7, 0], records.targets[7] = 98765, 12
    return records


def test_no_command_copies_an_arrays_maximum_or_its_rare_last_class(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE, data=UNDECLARED), save(tmp_path / "all.npz", with_an_outlier())
    simulate(job, "--data", data)
    tabir("init", "study", "--data", data)

    for file in ("run/job.toml", "study/job.toml"):
        facts = tomllib.loads((tmp_path / file).read_text())["data"]
        assert facts == {"shape": [4], "classes": 20, "range": [-10000, 100000], "reviewed": False}
    assert "classes = 20; range = [-10000.0, 100000.0]" in tabir("check", job, "--data", data).out
    assert "98765" not in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    "party",
    [
        ["server", "--listen", "127.0.0.1:1", "--out", "run"],
        ["client", "--server", "127.0.0.1:1", "--data", "all.npz", "--state", "state"],
    ],
    ids=["server", "client"],
)
def test_drafted_facts_are_reviewed_before_a_deployment(tmp_path, party):
    tabir("init", "study", "--data", save(tmp_path / "all.npz", blobs(300)))
    result = tabir(party[0], "study/job.toml", "--identity", "nowhere", *party[1:])

    assert result.status == 2
    assert "remove the line `reviewed = false`" in result.err


def test_neighbouring_files_publish_the_same_counts_even_of_a_small_class(tmp_path):
    job, published = write_job(tmp_path, privacy=PRIVATE), []
    for rare in (7, 8):
        labels = torch.tensor([0] * 73 + [1] * 120 + [2] * rare)
        data = save(tmp_path / "all.npz", TensorRecords(blobs(len(labels)).inputs, labels))
        published.append(simulate(job, "--data", data, "--split", "labels:1", out=f"run-{rare}")[0]["sites"])

    assert published[0] == published[1]
    assert sorted(published[0].values()) == [10, 70, 120]


def test_the_private_folders_say_so_and_two_runs_on_one_file_share_no_hash_of_it(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE), save(tmp_path / "all.npz", blobs(90))
    for out in ("one", "two"):
        simulate(job, "--data", data, "--capture", out=out)
    one, two = (
        re.findall("[0-9a-f]{32,}", (tmp_path / out / "sites/site-0/given.json").read_text()) for out in ("one", "two")
    )

    assert one and not set(one) & set(two)
    for folder in (tmp_path / "one/sites", tmp_path / "one/captures"):
        assert "This folder is private" in (folder / "PRIVATE.txt").read_text()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_baselines_are_charged_and_the_summary_the_report_and_the_ledger_agree(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE), save(tmp_path / "all.npz", blobs(600))
    options = ["--data", data, "--test", save(tmp_path / "test.npz", blobs(90, 1))]
    for more in (["--baseline", "pooled", "--baseline", "alone"], ["--baseline", "pooled"], []):
        summary, result = simulate(job, *options, *more)
        spent = budget("site-1")

        assert len(spent["events"]) == 3
        assert 4.8 < independent_epsilon(spent["events"], 1e-6) <= spent["epsilon"] <= spent["max_epsilon"] < 5.6
        assert summary["privacy"]["epsilon_by_site"]["site-1"] == pytest.approx(spent["epsilon"])
        assert epsilon_tile(tmp_path / "run") == pytest.approx(summary["privacy"]["epsilon"], abs=0.005)
        assert f"epsilon {summary['privacy']['epsilon']:.2f}" in result.out


@pytest.mark.parametrize(("cap", "scored"), [(4.6, False), (3, True)])
def test_no_baseline_is_trained_past_a_given_cap_and_the_cap_that_is_named_is_enough(tmp_path, cap, scored):
    job, test = write_job(tmp_path, privacy=PRIVATE), save(tmp_path / "test.npz", blobs(90, 1))
    files = [save(tmp_path / f"{rows}.npz", blobs(rows, rows)) for rows in (400, 150, 60)]
    options = [part for file in files for part in ("--data", file)] + ["--test", test, "--out", "run"]
    options += ["--site-test", save(tmp_path / "held.npz", blobs(90, 2))] * scored
    options += ["--baseline", "pooled", "--baseline", "alone", "--max-epsilon"]
    result = tabir("simulate", job, *options, cap)
    needed = float(re.search(r"baselines need --max-epsilon (\d+\.?\d+)", result.err)[1])

    assert (result.status, budget("site-0")["epsilon"] <= 3) == (2, True)
    assert not (tmp_path / "run/baselines.json").exists()
    assert tabir("simulate", job, *options, needed).status == 0
    assert max(budget(f"site-{index}")["epsilon"] for index in range(3)) == pytest.approx(needed, abs=0.01)


def test_an_excerpt_is_found_even_where_records_are_alike_by_chance(tmp_path):
    job, records = write_job(tmp_path, privacy=PRIVATE), TensorRecords(blobs(900).inputs.sign(), blobs(900).targets)
    data = save(tmp_path / "all.npz", TensorRecords(records.inputs[:600], records.targets[:600]))

    def status(rows):
        test = save(tmp_path / "test.npz", TensorRecords(records.inputs[rows], records.targets[rows]))
        return tabir("simulate", job, "--data", data, "--test", test, "--out", "run").status

    assert (status(slice(200, 400)), status(slice(600, 900))) == (2, 0)


def test_scoring_that_the_cap_has_no_room_for_is_skipped_and_can_be_added_later(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE), save(tmp_path / "all.npz", blobs(600))
    options = ["--data", data, "--site-test", save(tmp_path / "test.npz", blobs(900, 1))]
    summary, result = simulate(job, *options)

    assert (summary["rounds_completed"], summary["site_scores"]) == (2, None)
    assert summary["privacy"]["epsilon"] <= 3
    assert (tmp_path / "run/sites/site-0/own-scores.json").exists()
    for _ in range(2):
        summary, _ = simulate(job, *options, "--max-epsilon", 4.5)
        assert summary["site_scores"]["metrics"]["accuracy"] > 0.4
        assert 4 < summary["privacy"]["epsilon_by_site"]["site-0"] == budget("site-0")["epsilon"]
        assert epsilon_tile(tmp_path / "run") == pytest.approx(summary["privacy"]["epsilon"], abs=0.005)
    assert "--max-epsilon 4." in result.err


@pytest.mark.parametrize("how", ["ids", "holdout", "holdout over grpc"])
def test_scoring_costs_nothing_more_where_the_held_out_people_are_proven_to_be_others(tmp_path, how):
    job = started(tmp_path, data := write(tmp_path / "visits.csv", visits(1500)))
    options = ["--site-test", write(tmp_path / "others.csv", visits(300, seed=1))]
    if how != "ids":
        options = ["--set", "data.holdout=0.2"] + ["--transport", "grpc"] * ("grpc" in how)
    result = tabir("simulate", job, "--data", data, "--set", "training.rounds=2", "--out", "run", *options)
    summary = json.loads((tmp_path / "run/summary.json").read_text())

    assert result.status == 0, result.err
    assert summary["site_scores"]["rows"] == pytest.approx(300, abs=75)
    assert sum(summary["sites"].values()) == pytest.approx(1500 if how == "ids" else 1200, abs=20)
    assert summary["privacy"]["epsilon"] == pytest.approx(budget("site-0")["epsilon"], abs=0.02)
    assert summary["privacy"]["epsilon"] <= 3 < budget("site-0")["epsilon_of_both"]


def test_a_folder_with_a_file_of_the_users_is_not_taken_for_the_run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/schema.toml").write_text("mine")
    result = tabir("simulate", write_job(tmp_path), "--data", save(tmp_path / "all.npz", blobs(30)), "--out", "run")

    assert (result.status, (tmp_path / "run/schema.toml").read_text()) == (2, "mine")


@pytest.mark.parametrize("change", ["training.rounds=1000000000", "federation.sites=10000000"])
def test_absurd_sizes_are_refused_by_their_key(tmp_path, change):
    result = tabir("check", write_job(tmp_path), "--data", save(tmp_path / "all.npz", blobs(30)), "--set", change)

    assert (result.status, f"{change.partition('=')[0]} should be less than or equal to" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.classes=1000000000", "from 2 to 1,000,000"),
        ("model.args.depth=100000000", "less than or equal to 1000"),
        ("model.args.width=100000", "may have 250,000,000 weights"),
    ],
)
def test_an_absurd_built_in_model_is_refused_before_it_is_built(tmp_path, change, message):
    job = write_job(tmp_path, model={"factory": "mlp"})
    result = tabir("check", job, "--data", save(tmp_path / "all.npz", blobs(30)), "--set", change)

    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize("transport", ["memory", "grpc"])
def test_a_site_without_records_looks_like_any_small_site_in_training_scoring_and_baselines(tmp_path, transport):
    job = write_job(tmp_path, privacy=PRIVATE, data={"holdout": 0.2})
    data, test = save(tmp_path / "all.npz", blobs(200, classes=2)), save(tmp_path / "test.npz", blobs(50, 1))
    options = ["--split", "labels:1", "--baseline", "alone", "--transport", transport]
    result = tabir("simulate", job, "--data", data, "--test", test, *options, "--out", "run")
    assert result.status == 0, result.err
    summary = json.loads((tmp_path / "run/summary.json").read_text())

    assert min(summary["sites"].values()) == 8  # the least public count, less the share that is held out
    assert len(summary["site_scores"]["sites"]) == 3
    assert len(json.loads((tmp_path / "run/baselines.json").read_text())["alone"]) == 3
    assert min(summary["privacy"]["epsilon_by_site"].values()) > 4


def test_a_run_that_was_handed_on_without_its_ledgers_keeps_its_epsilon(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE), save(tmp_path / "all.npz", blobs(90))
    summary, _ = simulate(
        job, "--data", data, "--test", save(tmp_path / "test.npz", blobs(9, 1)), "--baseline", "pooled"
    )
    shutil.rmtree(tmp_path / "run/sites")

    assert "no longer holds the sites' ledgers" in tabir("simulate", job, "--data", data, "--out", "run").err
    assert tabir("report", "run").status == 0
    assert epsilon_tile(tmp_path / "run") == pytest.approx(summary["privacy"]["epsilon"], abs=0.005)


def test_a_shuffled_sample_of_a_table_with_few_values_is_told_from_a_fresh_one():
    def table(rows, seed):
        values = torch.randint(5, (rows, 3), generator=torch.Generator().manual_seed(seed))
        return TensorRecords(values[:, :2].float(), values[:, 2])

    training = table(2000, 0)

    assert overlap(training, Subset(training, torch.randperm(2000)[:1800])) == 1800
    assert not any(overlap(training, table(rows, seed)) for seed in range(1, 6) for rows in (20, 500, 1800))


def test_a_rare_last_class_that_the_job_weighs_is_public_already(tmp_path):
    job = write_job(tmp_path, privacy=PRIVATE, data=UNDECLARED, training={"class_weights": [1.0, 1.0, 9.0]})
    records = blobs(200, classes=2)
    records.targets[:3] = 2
    simulate(job, "--data", save(tmp_path / "all.npz", records))

    assert tomllib.loads((tmp_path / "run/job.toml").read_text())["data"]["classes"] == 3
