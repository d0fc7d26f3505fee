import numpy as np
import pytest

from support.audits import DIGITS, audit, digits, simulate
from support.commands import tabir
from support.jobs import save, write_job
from tabir_core.data.records import TensorRecords

TABLE = {"schema": "schema.toml", "label": "dose", "shape": None, "classes": None}
LABELS = {"category": '{type="category", values=["0", "1"]}', "number": '{type="number", min=-1, max=2}'}


@pytest.mark.parametrize(("rate", "verdict"), [(0.5, "leaks"), (1e-9, "no leak found")], ids=["trained", "untrained"])
def test_classes_show_only_in_a_trained_model(tmp_path, rate, verdict):
    job = write_job(tmp_path, data=DIGITS, training={"rounds": 5, "learning_rate": rate})
    data = save(tmp_path / "all.npz", digits(0, 900))
    found = audit("model-inversion", simulate(job, data), "--truth", data)

    assert found["verdict"] == verdict
    assert (found["attacks"]["classes"]["recognised"] == 10) == (verdict == "leaks")


def test_two_classes_of_small_images_show_too_and_an_earlier_audits_files_go(tmp_path):
    every = digits(0, 900)
    data = save(tmp_path / "two.npz", TensorRecords(*(own[every.targets < 2] for own in (every.inputs, every.targets))))
    run = simulate(write_job(tmp_path, data=DIGITS | {"classes": 2}, training={"rounds": 5}), data)
    (out := tmp_path / "out").mkdir()
    for name in ("audit.json", "reconstruction.csv", "mine.txt"):
        (out / name).touch()
    result = tabir("audit", "model-inversion", run, "--truth", data, "--out", out)

    assert result.out.startswith("Leaks")
    assert sorted(path.name for path in out.glob("[a-z]*")) == ["audit.json", "mine.txt", "report.html"]


def table_run(folder, label):
    """The label follows the gene in nine rows of ten, and has nothing to do with age."""
    rng = np.random.default_rng(0)
    gene, age = rng.integers(2, size=1500), rng.integers(100, size=1500)
    rows = zip(gene, age, gene ^ (rng.random(1500) < 0.1), strict=True)
    (folder / "rows.csv").write_text("gene,age,dose\n" + "".join(f"{'ab'[g]},{a},{d}\n" for g, a, d in rows))
    (folder / "schema.toml").write_text(
        f'[columns]\ngene = {{type="category", values=["a", "b"]}}\n'
        f'age = {{type="integer", min=0, max=99}}\ndose = {LABELS[label]}\n'
    )
    return simulate(write_job(folder, data=TABLE, training={"rounds": 5}), folder / "rows.csv")


@pytest.mark.parametrize("label", LABELS)
def test_the_column_that_decides_the_label_is_inferred_and_another_is_not(tmp_path, label):
    rows = tmp_path / "rows.csv"
    found = audit("model-inversion", table_run(tmp_path, label), "--truth", rows, "--non-members", rows)
    gene = found["attacks"]["gene"]

    assert (found["verdict"], found["details"]["leaking"]) == ("leaks", ["gene"])
    assert (gene["accuracy"], gene["baseline"]) == pytest.approx((0.9, 0.5), abs=0.03)
    assert gene["gain_on_non_members"] == gene["gain"]


def test_one_column_can_be_chosen(tmp_path):
    run, truth = table_run(tmp_path, "category"), ["--truth", tmp_path / "rows.csv"]
    unknown = tabir("audit", "model-inversion", run, *truth, "--column", "dose", "--out", tmp_path / "audit")

    assert audit("model-inversion", run, *truth, "--column", "AGE")["verdict"] == "no leak found"
    assert (unknown.status, "not one of the model's inputs: gene, age" in unknown.err) == (2, True)
