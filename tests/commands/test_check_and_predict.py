import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support.commands import tabir
from support.jobs import PRIVATE, blobs, save, write_job
from support.patients import started, visits, write
from tabir_core.job.job import Job
from tabir_ingest.loading import load_records

QUICK = ["--set", "privacy.mode=off", "--set", "aggregation.method=plain", "--set", "model.factory=linear"]


def test_the_plan_is_what_a_site_then_spends(tmp_path):
    job, data = write_job(tmp_path, privacy=PRIVATE, federation={"sites": 1}), save(tmp_path / "all.npz", blobs(333))
    plan = dict(re.findall(r"^  ([a-z ]+?) +([\d.]+)", tabir("check", job, "--data", data).out, re.MULTILINE))
    assert {path.name for path in tmp_path.iterdir()} == {"job.toml", "all.npz"}
    tabir("simulate", job, "--data", data, "--out", tmp_path / "run")
    (spent,) = json.loads(tabir("budget", tmp_path / "run/sites/site-0", "--json").out)["jobs"]

    keys = ("public rows", "sample rate", "steps", "noise multiplier", "epsilon")
    assert [float(plan[key]) for key in keys] == pytest.approx([spent[key.replace(" ", "_")] for key in keys], abs=1e-3)
    assert plan["dropouts survived"] == "0"


def test_every_problem_is_found_at_once(tmp_path):
    table = visits(200)
    tabir("init", tmp_path, "--data", write(tmp_path / "visits.csv", table), "--label", "outcome")
    table.loc[5:50, "age"], table.loc[9:60, "ward"], table.loc[1, "Patient ID"] = "old", "7", table.loc[0, "Patient ID"]
    result = tabir(
        "check", tmp_path / "job.toml", "--data", write(tmp_path / "bad.csv", table), "--set", "aggregation.method=krum"
    )

    assert (result.status, result.err.splitlines()[0]) == (2, "Error: 5 problems.")
    for problem in ("is a draft", "row 7, column 'age'", "row 11, column 'ward'", "row 3: the id", "not 'krum'"):
        assert problem in result.err


def test_a_model_unfit_for_dp_is_found(tmp_path):
    code = "def build():\n    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))"
    job = write_job(tmp_path, code, model={"factory": "own.py:build"}, privacy=PRIVATE)

    assert "Replace it with nn.GroupNorm" in tabir("check", job, "--data", save(tmp_path / "all.npz", blobs(50))).err


def predicted(run, data, *options):
    result = tabir("predict", run, data, "--out", run / "predictions.csv", "--overwrite", *options)
    assert result.status == 0, result.err
    return pd.read_csv(run / "predictions.csv", keep_default_na=False)


def trained(folder, table, label="outcome", *options):
    job = started(folder / "job", data := write(folder / "visits.csv", table), label)
    result = tabir("simulate", job, "--data", data, "--test", data, "--out", folder / "run", *QUICK, *options)
    assert result.status == 0, result.err
    return folder / "run", json.loads((folder / "run/summary.json").read_text())["metrics"]


def test_predictions_have_the_labels_names_and_need_no_label_or_id(tmp_path):
    table = visits()
    table["outcome"] = table["outcome"].replace("ill", "=ill()")
    run, metrics = trained(tmp_path, table)
    whole = predicted(run, tmp_path / "visits.csv")
    bare = predicted(run, write(tmp_path / "new.csv", table.iloc[:, -2:0:-1], ";"))
    unknown = predicted(run, write(tmp_path / "new.csv", table.assign(outcome="to be seen")))

    assert list(whole) == ["Patient ID", "outcome", "probability_=ill()", "probability_well", "row_in_file"]
    assert set(whole["outcome"]) == {"'=ill()", "well"}
    assert (whole["outcome"].str.lstrip("'") == table["outcome"]).mean() == pytest.approx(metrics["accuracy"])
    assert bare.equals(whole.iloc[:, 1:])
    assert unknown.equals(whole)


def test_predictions_keep_whichever_ids_the_file_has(tmp_path):
    table = visits(200)
    run, _ = trained(tmp_path, table.assign(visit_id=[f"V{at}" for at in range(200)]))

    assert predicted(run, write(tmp_path / "new.csv", table))["Patient ID"].equals(table["Patient ID"])


def test_a_number_is_predicted_in_its_own_units(tmp_path):
    run, metrics = trained(tmp_path, table := visits(), "cost")
    errors = predicted(run, tmp_path / "visits.csv")["cost"] - table["cost"].astype(float)

    assert errors.abs().mean() == pytest.approx(metrics["mae"], rel=1e-3)


def test_several_label_columns(tmp_path):
    table = visits()
    table["old"] = np.where(table["age"].astype(int) > 54, "yes", "no")
    run, metrics = trained(tmp_path, table, "outcome", "--set", 'data.label=["outcome", "old"]')
    right = predicted(run, tmp_path / "visits.csv")[["outcome", "old"]] == table[["outcome", "old"]]

    assert right.to_numpy().mean() == pytest.approx(metrics["accuracy"])
    assert right.mean().min() > 0.75


def test_a_jobs_own_code_comes_only_from_the_job_option(tmp_path):
    code, data = "def build():\n    return nn.Linear(4, 3)", save(tmp_path / "all.npz", records := blobs(30))
    job = write_job(tmp_path, code, model={"factory": "own.py:build"})
    tabir("simulate", job, "--data", data, "--out", run := tmp_path / "run", "--set", "training.rounds=3")
    (run / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    np.savez(tmp_path / "new.npz", x=records.inputs)
    weights = load_file(run / "model.safetensors")

    assert tabir("predict", run, data, "--out", tmp_path / "out.csv").status == 2
    found = predicted(run, tmp_path / "new.npz", "--job", job)
    assert found.iloc[:, 1:].to_numpy() == pytest.approx(
        (records.inputs @ weights["weight"].T + weights["bias"]).softmax(1).numpy(), abs=1e-6
    )
    assert not (tmp_path / "ran").exists()


def test_a_run_that_diverged_predicts_nothing(tmp_path):
    job = write_job(tmp_path, training={"learning_rate": 1e9}, aggregation={"method": "masked"})
    tabir("simulate", job, "--data", data := save(tmp_path / "all.npz", blobs(30)), "--out", tmp_path / "run")
    result = tabir("predict", tmp_path / "run", data, "--out", tmp_path / "out.csv")

    assert (result.status, "holds no trained model" in result.err, (tmp_path / "out.csv").exists()) == (2, True, False)


def test_predictions_never_replace_the_records(tmp_path):
    run, _ = trained(tmp_path, visits(100))
    before = (tmp_path / "visits.csv").read_bytes()

    assert tabir("predict", run, tmp_path / "visits.csv", "--out", tmp_path / "visits.csv").status == 2
    assert (tmp_path / "visits.csv").read_bytes() == before


def paint(folder, names, count=12):
    """Each class has a colour of its own, in files of several kinds and sizes."""
    for name, colour in names.items():
        (folder / name).mkdir(parents=True)
        for at in range(count):
            Image.new("RGB", (8 + at, 8), colour).save(folder / name / f"{at}.{('png', 'JPG', 'bmp')[at % 3]}")
        (folder / name / ".DS_Store").write_text("")
    return folder


def test_folders_of_images_keep_their_classes_where_a_site_lacks_one(tmp_path):
    job = write_job(tmp_path, data={"shape": None, "classes": None}, federation={"sites": 2}, training={"rounds": 10})
    north, south = (
        paint(tmp_path / "north", {"rose": "red", "sky": "blue"}),
        paint(tmp_path / "south", {"Leaf": "green", "Sky": "blue"}),
    )
    assert tabir("simulate", job, "--data", north, "--data", south, "--out", tmp_path / "run").status == 0
    found = predicted(tmp_path / "run", paint(tmp_path / "new", {"a": "green", "b": "red", "c": "blue"}, 1))

    assert dict(zip(found["file"], found["prediction"].str.lower(), strict=True)) == {
        "a/0.png": "leaf",
        "b/0.png": "rose",
        "c/0.png": "sky",
    }


def test_sixteen_bit_images_are_scaled_and_a_broken_or_stray_one_is_named(tmp_path):
    job = write_job(tmp_path, data={"shape": [2, 2], "classes": ["a", "b"]})
    (folder := tmp_path / "scans/b").mkdir(parents=True)
    Image.fromarray(np.full((2, 2), 16448, np.uint16)).save(folder / "scan.png")
    record = load_records(Job.load(job), folder.parent).take(torch.arange(1))
    assert (record.inputs.unique().item(), record.targets.item()) == (pytest.approx(64 / 255), 1)

    (folder / "cut.png").write_bytes((folder / "scan.png").read_bytes()[:30])
    assert "cut.png cannot be read as an image" in tabir("check", job, "--data", folder.parent).err
    (folder / "cut.png").rename(folder.parent / "stray.png")
    assert "stray.png is not in the folder of a class: a, b" in tabir("check", job, "--data", folder.parent).err


def test_text_in_a_run_folder_is_not_handed_to_the_jobs_code(tmp_path):
    code, data = (
        "def build(source):\n    open(source, 'w')\n    return nn.Linear(4, 3)",
        save(tmp_path / "all.npz", blobs(30)),
    )
    job = write_job(tmp_path, code, model={"factory": "own.py:build", "args": {"source": str(tmp_path / "mine")}})
    tabir("simulate", job, "--data", data, "--out", run := tmp_path / "run")
    (run / "job.toml").write_text((run / "job.toml").read_text().replace("/mine", "/theirs"))

    assert "If you trust that" in tabir("predict", run, data, "--job", job, "--out", tmp_path / "out.csv").err
    assert not (tmp_path / "theirs").exists()
