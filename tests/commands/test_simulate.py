import json
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from support.commands import repeated, tabir
from support.jobs import MASKED, PRIVATE, blob_sites, blobs, save, write_job
from tabir_core.data.records import TensorRecords
from tabir_core.storage import locked

UNDECLARED = {"shape": None, "classes": None}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("all.npz", blobs(600))
    save("test.npz", blobs(200, seed=9))


def simulate(*options, data="all.npz", out="run"):
    return tabir("simulate", "job.toml", "--data", data, "--out", out, *options)


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_the_least_job_trains_privately_and_leaves_a_whole_run_folder(tmp_path):
    (tmp_path / "job.toml").write_text('[model]\nfactory = "mlp"\n[training]\nrounds = 12\n[federation]\nsites = 3\n')
    result, run = simulate("--test", "test.npz", "--set", "training.learning_rate=0.5"), tmp_path / "run"
    summary = summary_of(run)

    assert result.status == 0
    assert "round 12/12  accuracy" in result.out
    assert "survives 0 dropouts" in result.err
    assert (summary["format"], summary["rounds_completed"], summary["stop_reason"]) == (1, 12, "completed")
    assert (summary["privacy"]["mode"], summary["aggregation"]) == ("local", "masked")
    assert summary["metrics"]["accuracy"] > 0.8
    assert summary["metric_sources"]["accuracy"] == "the coordinator's test set"
    kept = tomllib.loads((run / "job.toml").read_text())
    assert (kept["data"]["shape"], kept["data"]["classes"], kept["training"]["learning_rate"]) == ([4], 3, 0.5)
    assert f"{summary['metrics']['accuracy']:.3f}" in (run / "report.html").read_text()
    assert "Total: epsilon 2.9" in tabir("budget", run / "sites/site-2").out


def test_running_a_finished_run_again_changes_nothing(tmp_path):
    write_job(tmp_path, privacy=PRIVATE)
    simulate()
    before = summary_of(tmp_path / "run"), load_file("run/model.safetensors"), tabir("budget", "run/sites/site-0").out

    assert simulate().status == 0
    assert (summary_of(tmp_path / "run"), tabir("budget", "run/sites/site-0").out) == (before[0], before[2])
    assert_close(load_file("run/model.safetensors"), before[1], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "options", "named"),
    [
        ("other.npz", [], "--data or --split"),
        ("all.npz", ["--split", "labels:2"], "--data or --split"),
        ("all.npz", ["--test", "other.npz"], "--test"),
        ("all.npz", ["--site-test", "other.npz"], "--site-test"),
    ],
)
def test_a_run_is_not_passed_off_as_one_on_other_records(tmp_path, data, options, named):
    write_job(tmp_path, training={"rounds": 1})
    (other := blobs(600)).inputs[555, 0] += 1e-3
    save("other.npz", other)
    assert simulate().status == simulate("--test", "test.npz", "--site-test", "test.npz", "--split", "IID").status == 0
    before, result = summary_of(tmp_path / "run"), simulate(*options, data=data)

    assert (result.status, f"other records: {named} changed" in result.err) == (2, True)
    assert summary_of(tmp_path / "run") == before


def test_records_may_be_mended_until_a_round_has_counted(tmp_path):
    write_job(tmp_path, data={"range": [-9, 9]}, aggregation=MASKED)
    save("unscaled.npz", TensorRecords(blobs(600).inputs * 1e12, blobs(600).targets))

    assert (simulate(data="unscaled.npz").status, simulate().status) == (1, 0)


def test_real_processes_give_the_model_of_the_simulation_in_memory(tmp_path, monkeypatch):
    write_job(tmp_path, data=UNDECLARED, strategy={"name": "scaffold"}, aggregation=MASKED)
    assert simulate("--split", "dirichlet:0.5", "--device", "cpu", out="memory").status == 0
    # This process is told of a GPU, which it has no use for. The sites' processes find none.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert simulate("--split", "dirichlet:0.5", "--transport", "grpc", out="grpc").status == 0

    assert_close(load_file("grpc/model.safetensors"), load_file("memory/model.safetensors"), atol=0, rtol=0)


def test_several_files_are_one_site_each(tmp_path):
    write_job(tmp_path)
    files = [save(f"{index}.npz", partition) for index, partition in enumerate(blob_sites(5, 6, 7))]

    assert tabir("simulate", "job.toml", *repeated("--data", files), "--out", "run").status == 0
    assert summary_of(tmp_path / "run")["sites"] == {"site-0": 5, "site-1": 6, "site-2": 7}


def test_regression_on_a_table_is_scored_in_the_labels_own_units(tmp_path):
    rng = np.random.default_rng(0)
    area, noise = rng.uniform(20, 200, 900), rng.normal(0, 5000, 900)
    (tmp_path / "homes.csv").write_text(
        "area,price\n" + "".join(f"{a},{3000 * a + e}\n" for a, e in zip(area, noise, strict=True))
    )
    bounds = {"area": 200, "price": 700_000}
    (tmp_path / "schema.toml").write_text(
        "".join(f'[columns.{n}]\ntype="number"\nmin=0\nmax={m}\n' for n, m in bounds.items())
    )
    write_job(tmp_path, data=UNDECLARED | {"schema": "schema.toml", "label": "price"}, training={"rounds": 30})
    simulate("--test", "homes.csv", data="homes.csv")

    metrics = summary_of(tmp_path / "run")["metrics"]
    assert (metrics["rmse"], metrics["mae"]) == pytest.approx((noise.std(), abs(noise).mean()), rel=0.02)
    assert (tmp_path / "run/schema.toml").exists()


def test_a_users_model_and_loss_with_dp(tmp_path):
    code = """
    def build(inputs, width):
        return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 1))

    def loss(outputs, targets):
        return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())
    """
    model = {"factory": "own.py:build", "args": {"width": 8}, "loss": "own.py:loss"}
    write_job(
        tmp_path, code, model=model, data=UNDECLARED, training={"rounds": 8, "learning_rate": 0.5}, privacy=PRIVATE
    )
    simulate("--test", save("others.npz", blobs(500, 1, classes=2)), data=save("two.npz", blobs(1500, classes=2)))

    assert summary_of(tmp_path / "run")["metrics"]["accuracy"] > 0.9


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3)], ids=["grey", "channels last"])
def test_the_built_in_cnn_learns_from_bytes(tmp_path, shape):
    labels = torch.arange(300) % 2
    images = torch.randint(100, (300, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images[labels == 1, :4] += 150
    write_job(tmp_path, model={"factory": "cnn"}, data=UNDECLARED, training={"rounds": 5, "learning_rate": 0.02})
    simulate("--test", "images.npz", data=save("images.npz", TensorRecords(images, labels)))

    assert summary_of(tmp_path / "run")["metrics"]["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "test.npz"], "is for 3 sites, but --data names 2 files"),
        (["--test", "gone.npz"], "gone.npz does not exist"),
        (["--test", "job.toml"], "set data.schema and data.label"),
        (["--set", "privacy.epsilon"], "--set takes KEY=VALUE"),
        (["--out", "."], "holds a job.toml"),
        (["--out", "all.npz/run"], "Cannot write to all.npz/run"),
    ],
)
def test_bad_input_is_one_line_and_status_two(tmp_path, options, message):
    job = write_job(tmp_path).read_text()
    result = simulate(*options)

    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert (tmp_path / "job.toml").read_text() == job


def test_a_failed_run_is_status_one(tmp_path):
    write_job(tmp_path, training={"learning_rate": 1e9}, aggregation=MASKED)
    result = simulate()

    assert result.status == 1
    assert "Lower the learning rate" in result.err
    assert "Training diverged" in (tmp_path / "run/report.html").read_text()


def test_a_folder_in_use_is_refused(tmp_path):
    write_job(tmp_path)
    with locked(tmp_path / "run"):
        assert "in use by another tabir process" in simulate().err
