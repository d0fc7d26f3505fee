"""What both generators keep of a table, and what they do not."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from scipy.stats import ks_2samp

from support.commands import tabir
from tabir_core.data.schema import Schema
from tabir_core.tensor_files import load_tensors, save_tensors
from tabir_tasks.synthesis.ctgan.modes import Modes
from tabir_tasks.synthesis.ctgan.training import train
from tabir_tasks.synthesis.lattice import lattices_of
from tabir_tasks.synthesis.loading import load_generator


def test_cells_look_like_the_real_ones(each):
    made = each.made()
    assert list(made) == list(each.rows) and len(made) == len(each.rows)
    assert made.age.str.fullmatch(r"\d+").all() and made.age.astype(int).between(0, 100).all()
    assert made.bill.str.fullmatch(r"(\d+\.\d\d)?").all()
    assert made.seen.str.fullmatch(r"202[0-3]-\d\d-\d\d").all()
    assert {"007", "012", "120"} <= set(made.ward) <= {"007", "012", "120", "999"}
    assert set(made.ill) == {"no", "yes"}
    assert made.patient.is_unique and not set(made.patient) & set(each.rows.patient)


def test_gaps_spikes_and_dependence_survive(each):
    made = each.made()
    assert (made.bill == "").mean() == pytest.approx(0.2, abs=0.07)
    assert (made.bill == "249.99").mean() == pytest.approx(0.24, abs=0.07)
    assert (made.ill[made.ward == "007"] == "yes").mean() > 0.8 > 0.2 > (made.ill[made.ward == "012"] == "yes").mean()


def test_marginals_follow_skew_under_loose_bounds_and_a_step_in_a_number(fitted):
    clinic = fitted("marginals")
    made = pd.read_csv(clinic.out)
    assert ks_2samp(made.bill.dropna(), clinic.rows.bill.dropna()).statistic < 0.05
    assert made.seen.str.startswith("2021").mean() > 0.93
    assert (made.ill[made.age >= 55] == "yes").mean() == pytest.approx(0.8, abs=0.07)
    assert (made.ill[made.age < 45] == "yes").mean() == pytest.approx(0.1, abs=0.07)


def test_nothing_that_is_saved_holds_an_id_or_a_pickle(each):
    files = [path for path in [each.out, *each.run.rglob("*")] if path.is_file()]
    assert each.marker.encode() in each.data.read_bytes()
    assert not [path for path in files if each.marker.encode() in path.read_bytes()]
    with safe_open(each.run / "generator.safetensors", "np") as file:
        about = json.loads(file.metadata()["note"])
        shapes = [file.get_tensor(name).shape for name in file.keys()]  # noqa: SIM118
    assert about["format"] == 1 and list(tomllib.loads(about["schema"])["columns"]) == list(each.rows)
    assert all(len(each.rows) not in shape for shape in shapes)


@pytest.mark.parametrize(
    ("where", "holds"),
    [
        (["ill=yes", "Age >= 61", "age<70"], lambda t: (t.ill == "yes") & t.age.astype(int).between(61, 69)),
        (["ill=2", "ward!=007"], lambda t: (t.ill == "yes") & t.ward.isin(["012", "120", "999"])),
        (["bill="], lambda t: t.bill == ""),
        (["bill>1000.005"], lambda t: t.bill.astype(float) > 1000),
        (["bill=249.99", "seen<2021-04-01"], lambda t: (t.bill == "249.99") & (t.seen < "2021-04-01")),
    ],
)
def test_conditions_are_obeyed(each, tmp_path, where, holds):
    conditions = [part for text in where for part in ("--where", text)]
    assert tabir("sample", each.run, "--rows", 300, *conditions, "--out", tmp_path / "more.csv").status == 0
    more = each.made(tmp_path / "more.csv")
    assert len(more) == 300 and holds(more).all()


def test_a_condition_on_a_late_column_moves_the_earlier_ones_as_filtering_would(fitted):
    generator = load_generator(fitted("marginals").run)
    free = np.vstack(list(generator.sample(40_000, seed=0)))
    given = np.vstack(list(generator.sample(8000, ["ill=yes", "bill<500"], seed=1)))
    filtered = free[(free[:, 4] == 1) & (free[:, 2] < 500)]
    assert max(ks_2samp(given[:, at], filtered[:, at]).statistic for at in range(5)) < 0.035
    assert ks_2samp(given[:, 0], free[:, 0]).statistic > 0.2


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("age>100", "almost no rows"),
        ("height>3", "The columns are age, ward"),
        ("patient=3", "The columns are age, ward"),
        ("ward=7", "one of 007, 012"),
        ("ward>007", "can only follow = or !="),
        ("age=old", "should be a number"),
    ],
)
def test_a_bad_condition_is_explained_and_leaves_the_old_file(fitted, tmp_path, where, said):
    (out := tmp_path / "more.csv").write_text("old")
    result = tabir("sample", fitted("marginals").run, "--rows", 5, "--where", where, "--out", out, "--overwrite")
    assert result.status == 2 and said in result.err and out.read_text() == "old"


def test_rows_are_fresh_unless_a_seed_is_given(each, tmp_path):
    def drawn(*options):
        assert (
            tabir("sample", each.run, "--rows", 20, *options, "--overwrite", "--out", tmp_path / "more.csv").status == 0
        )
        return (tmp_path / "more.csv").read_text()

    assert drawn("--seed", 3) == drawn("--seed", 3) != drawn() != drawn()


def test_what_is_no_generator_is_refused(fitted, tmp_path):
    def refusal():
        result = tabir("sample", tmp_path, "--rows", 5, "--out", tmp_path / "more.csv")
        assert result.status == 2
        return result.err

    assert "holds no generator" in refusal()
    whole, path = fitted("marginals").run / "generator.safetensors", tmp_path / "generator.safetensors"
    path.write_bytes(whole.read_bytes()[:-100])
    assert "damaged" in refusal()
    tensors, note = load_tensors(whole)
    save_tensors(path, tensors, json.dumps(json.loads(note) | {"format": 2}))
    assert "newer Tabir" in refusal()


NUMBERS = Schema.model_validate({"columns": {name: {"type": "integer", "min": 0, "max": 10**6} for name in "abc"}})


def test_modes_give_values_back_and_none_stands_for_a_lone_row():
    rng, lattice = np.random.default_rng(0), lattices_of(NUMBERS)[0]
    usual = np.r_[rng.normal(1000, 50, 500).round(), rng.normal(9000, 300, 500).round(), [0] * 300, lattice.gap]
    modes = Modes.fitted(lattice, np.r_[usual, 777_777], rng)
    assert (modes.decode(lattice, *modes.encode(usual, rng)) == usual).mean() > 0.995
    assert np.abs(modes.centres - 777_777).min() > 100_000
    assert np.abs(Modes.fitted(lattice, np.array([777_777.0]), rng).centres - 777_777).min() > 100_000


def test_ctgan_trains_on_a_device_and_loads_on_the_cpu(device, tmp_path):
    """On a table with no category, a constant column and an empty one."""
    values = np.c_[np.arange(40.0), np.full(40, 7.0), np.full(40, np.nan)]
    train(NUMBERS, values, torch.device(device), steps=3).save(tmp_path)
    made = np.vstack(list(load_generator(tmp_path).sample(50)))
    assert made.shape == (50, 3) and (made[:, 1] == 7).all() and np.isnan(made[:, 2]).all()
    assert len(np.unique(made[:, 0])) > 5
