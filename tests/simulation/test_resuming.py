"""What a run is held to beside its digest, and what its folder says was run."""

import shutil
import tomllib

import pytest
from safetensors.torch import save_file
from torch import nn

import tabir
from support.jobs import blobs, write_job

RECORDS = blobs(90)
PAIR = RECORDS.inputs, RECORDS.targets
CODE = "def same(x): return x\ndef build(): return nn.Linear(4, 3)\n"


@pytest.fixture
def run(tmp_path):
    job = write_job(tmp_path, CODE)
    return lambda overrides: tabir.simulate(job, PAIR, test=PAIR, overrides=overrides, out=tmp_path / "run")


def record_of(folder):
    return [(folder / "run" / name).read_text() for name in ("job.toml", "report.html")]


def test_an_augmentation_cannot_be_added(tmp_path, run):
    run({})
    before = record_of(tmp_path)
    shutil.rmtree(tmp_path / "run/sites")  # as in a run of 0.1.0, nothing says what it was given

    with pytest.raises(tabir.InputError, match=r"data\.augment or its file changed"):
        run({"data.augment": "own.py:same"})
    assert record_of(tmp_path) == before


def test_nor_can_it_or_the_starting_weights_change(tmp_path, run):
    (tmp_path / "more.py").write_text(CODE.replace("return x", "return -x"))
    for name in "ab":
        save_file(nn.Linear(4, 3).state_dict(), tmp_path / name)
    first = {"model.factory": "own.py:build", "data.augment": "own.py:same", "model.weights": "a"}

    assert run(first).summary == run(first).summary
    for key, value in [("data.augment", "more.py:same"), ("data.augment", None), ("model.weights", "b")]:
        with pytest.raises(tabir.InputError, match=f"{key} or its file changed"):
            run(first | {key: value})


def test_a_finished_run_records_only_what_took_effect(tmp_path, run):
    run({"training.early_stopping": 5})
    run({"training.eval_every": 2})
    kept = tomllib.loads((tmp_path / "run/job.toml").read_text())["training"]

    assert (kept["eval_every"], "early_stopping" in kept) == (1, False)
    with pytest.raises(tabir.InputError, match="no round left"):
        run({"training.early_stopping": 1})
