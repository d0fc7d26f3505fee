import csv
import json
import stat

import numpy as np
import pytest
import torch

from support.audits import DIGITS, EXAMPLES, QUICK, audit, digits, simulate
from support.commands import tabir
from support.jobs import MASKED, PRIVATE, save, write_job
from support.patients import started, visits, write
from tabir_audit.inversion import matching
from tabir_audit.inversion.scoring import score
from tabir_audit.spaces.arrays import Arrays
from tabir_audit.spaces.table import Table
from tabir_core.data.records import TensorRecords
from tabir_core.job.job import Job
from tabir_core.seeds import seeded_torch
from tabir_ingest.loading import load_records

ALONE = {"federation": {"sites": 1}, "training": {"rounds": 1}}
POOLING = """
def build():
    features = nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 12, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2, 1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(588, 10))
"""
CNN = {"code": POOLING, "model": {"factory": "own.py:build"}, "data": DIGITS}


def invert(folder, records, *options, **tables):
    job, data = write_job(folder, **(ALONE | tables)), save(folder / "truth.npz", records)
    return audit("inversion", simulate(job, data, "--capture"), "--truth", data, "--job", job, *QUICK, *options)


def psnr(guesses, truth):
    """Of each true image's nearest guess."""
    return (-10 * np.log10(((guesses[:, None] - truth.numpy()) ** 2).mean((2, 3)).min(0))).mean()


def test_images_are_rebuilt_through_a_convolutional_network(tmp_path, device):
    records = digits(0, 3)
    found = invert(tmp_path, records, "--device", device, **CNN)
    rebuilt = np.load(found["out"] / "reconstruction.npz")

    assert (found["verdict"], found["details"]["labels_right"]) == ("leaks", 1)
    assert found["attacks"][found["details"]["chosen"]]["psnr"] == pytest.approx(
        psnr(rebuilt["x"], records.inputs), abs=0.01
    )
    assert min(found["attacks"][name]["psnr"] for name in ("l2", "cosine")) > found["baseline"]["psnr"] + 8
    assert {stat.S_IMODE(path.stat().st_mode) for path in found["out"].glob("[!.]*")} == {0o600}


def test_at_epsilon_three_the_attack_does_no_better_than_the_baseline(tmp_path):
    found = invert(tmp_path, digits(0, 3), **CNN, privacy=PRIVATE)

    assert found["verdict"] == "no leak found"
    assert max(attack["psnr"] for attack in found["attacks"].values()) < found["baseline"]["psnr"]


def test_a_masked_sum_of_several_steps_is_attacked_as_a_whole(tmp_path):
    tables = {"federation": {"sites": 3}, "training": {"local_steps": 3, "learning_rate": 0.02}, "aggregation": MASKED}
    found = invert(tmp_path, digits(0, 3), "--site", "site-1", "--round", 2, **CNN, **tables)

    assert (found["details"]["site"], found["details"]["steps"], found["attacks"]["cosine"]["rebuilt"]) == (None, 3, 3)


def test_without_a_site_the_one_that_holds_the_truth_is_attacked(tmp_path):
    job = write_job(tmp_path, data=DIGITS)
    files = [save(tmp_path / f"{at}.npz", digits(at, at + 1)) for at in range(3)]
    found = audit(
        "inversion",
        simulate(job, files[0], "--data", files[1], "--data", files[2], "--capture"),
        "--truth",
        files[2],
        *QUICK,
    )

    assert (found["verdict"], found["details"]["site"]) == ("leaks", "site-2")


def test_bytes_with_their_channels_last_come_back_as_they_were(tmp_path):
    image = torch.randint(256, (1, 6, 5, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    found = invert(tmp_path, TensorRecords(image, torch.tensor([1])), data={"shape": None})

    assert np.array_equal(np.load(found["out"] / "reconstruction.npz")["x"], image)


@pytest.mark.parametrize(
    "layers",
    [
        "nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(64, 10)",
        "nn.GRU(8, 16, batch_first=True), Last(), nn.Linear(128, 10)",
    ],
)
def test_models_that_keep_statistics_or_have_no_batched_form(tmp_path, layers, device):
    code = f"""
    class Last(nn.Module):
        def forward(self, x):
            return x[0].flatten(1)

    def build():
        return nn.Sequential({layers})
    """
    found = invert(tmp_path, digits(0, 1), "--iterations", 60, "--device", device, **CNN | {"code": code})

    assert found["attacks"]["cosine"]["mismatch"] < 0.02


@pytest.mark.parametrize(
    "layer", ["nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)", "nn.LSTM(8, 8, batch_first=True)"]
)
def test_fused_layers_are_attacked_where_labels_are_floats(tmp_path, layer, device):
    code = f"""
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = {layer}, nn.Linear(8, 1)

        def forward(self, x):
            return self.head((y[0] if isinstance(y := self.layer(x), tuple) else y).mean(1))

    build = Net
    """
    records, data = TensorRecords(digits(0, 1).inputs, torch.tensor([-3.0])), DIGITS | {"classes": None}
    found = invert(tmp_path, records, "--iterations", 20, "--device", device, **CNN | {"code": code, "data": data})

    assert found["attacks"]["cosine"]["mismatch"] < 0.5


def test_a_regression_needs_no_label(tmp_path):
    records = TensorRecords(digits(0, 1).inputs, torch.tensor([-3.0]))
    code, data = POOLING.replace("588, 10", "588, 1"), DIGITS | {"classes": None}

    assert invert(tmp_path, records, **CNN | {"code": code, "data": data})["attacks"]["cosine"]["psnr"] > 25


def test_a_broken_attack_is_inconclusive_and_never_safe(tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "RATE", 0.0)
    monkeypatch.setattr(matching.Matcher, "l2", matching.Matcher.cosine)
    found = invert(tmp_path, digits(0, 1), "--iterations", 4, **CNN)

    assert found["verdict"] == "inconclusive"
    assert "its failure shows nothing" in found["page"]


def test_a_tables_rows_come_back_in_their_own_units_and_stay_text(tmp_path):
    rows = [["41", "=1+1", "7.5", "2020-03-01", "b", "x"], ["", "<b>", "-2", "2021-12-31", "", "z"]]
    names = ["age", "<i>kind", "dose", "seen", "ward", "bed"]
    lines = [[*names, "ill"], *([*row, ill] for row, ill in zip(rows, ["no", "yes"], strict=True))]
    (tmp_path / "rows.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    (tmp_path / "schema.toml").write_text(
        '[columns]\nage = {type="integer", min=0, max=99}\n"<i>kind" = {type="category", values=["=1+1", "<b>", "c"]}\n'
        'dose = {type="number", min=-5, max=10}\nseen = {type="datetime", min=2020-01-01, max=2023-01-01}\n'
        'ward = {type="category", values=["a", "b"]}\nbed = {type="category", values=["x", "y", "z"]}\n'
        'ill = {type="category", values=["no", "yes"]}\n'
    )
    data = {"schema": "schema.toml", "label": "ill", "shape": None, "classes": None}
    job = write_job(tmp_path, **ALONE, data=data, model={"factory": "mlp"})
    found = audit(
        "inversion", simulate(job, tmp_path / "rows.csv", "--capture"), "--truth", tmp_path / "rows.csv", *QUICK
    )
    header, *written = csv.reader((found["out"] / "reconstruction.csv").read_text().splitlines())

    assert found["attacks"]["linear"]["share_right"] == 1
    assert (header, sorted(written)) == (names, [rows[1], ["41", "'=1+1", *rows[0][2:]]])
    assert "&lt;i&gt;kind" in found["page"]
    assert "<i>kind" not in found["page"]


def test_text_comes_back_in_order(tmp_path):
    (tmp_path / "text.txt").write_text(line := "Now is the winter of our discontent")
    job, changes = EXAMPLES / "shakespeare/job.toml", "federation.sites=1 privacy.mode=off aggregation.method=plain"
    changes += " training.rounds=1 training.local_steps=1 training.optimizer=sgd model.args.depth=1 model.args.width=32"
    options = [part for change in changes.split() for part in ("--set", change)]
    tabir("simulate", job, "--data", tmp_path / "text.txt", "--capture", "--out", tmp_path / "run", *options)
    found = audit(
        "inversion",
        tmp_path / "run",
        "--truth",
        tmp_path / "text.txt",
        "--job",
        job,
        "--iterations",
        150,
        "--restarts",
        1,
    )

    assert (found["verdict"], found["details"]["tokens_found"]) == ("leaks", 1)
    assert json.loads((found["out"] / "reconstruction.txt").read_text()) == line[:32]


def test_other_records_of_the_same_kind_do_not_count_as_rebuilt():
    space, truth = Arrays((8, 8), [0, 1]), digits(0, 1797).inputs
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0))
    strangers, members = truth[order[:32]], truth[order[32:]]
    averages = torch.stack([truth[digits(0, 1797).targets == label].mean(0) for label in range(10)])

    assert not score(space, strangers, members).leaks
    assert not score(space, averages, members).leaks
    assert score(space, members[:32] + 0.02, members).rebuilt.all()


@pytest.mark.parametrize(
    ("capture", "options", "message"),
    [
        ([], ["--job", "job.toml"], "has no captures"),
        (["--capture"], [], "code is never loaded from a run folder"),
        (["--capture-round", 1], ["--job", "job.toml", "--round", 2], "no capture of round 2, only of round 1"),
        (["--capture"], ["--job", "job.toml", "--site", "north"], "no contribution from north. It has: site-0"),
        (["--capture"], ["--job", "other/job.toml"], "model.factory is"),
        (["--capture"], ["--job", "job.toml", "--out", "run"], "holds a report.html that is not an audit's"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, capture, options, message):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path / "other", **CNN | {"code": POOLING + "# changed"})
    simulate(write_job(tmp_path, **CNN), save("truth.npz", digits(0, 3)), *capture)
    result = tabir("audit", "inversion", "run", "--truth", "truth.npz", "--out", "audit", *options)

    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert message in result.err


def test_a_truth_given_twice_still_leaks_and_a_wrong_one_is_inconclusive(tmp_path):
    job, data = write_job(tmp_path, **ALONE, data=DIGITS), save(tmp_path / "truth.npz", digits(0, 1))
    run, wrong = simulate(job, data, "--capture"), save(tmp_path / "wrong.npz", digits(1, 2))

    assert audit("inversion", run, "--truth", data, "--truth", data, "--iterations", 8)["verdict"] == "leaks"
    assert audit("inversion", run, "--truth", wrong, "--iterations", 8)["verdict"] == "inconclusive"


def test_in_a_narrow_table_an_exact_row_counts_and_a_stranger_does_not(tmp_path):
    job = Job.load(
        started(tmp_path, data := write(tmp_path / "visits.csv", visits(332).drop(columns=["seen", "cost"]))),
        ["model.factory=linear"],
    )
    space, rows = Table(job.schema, ["outcome"]), load_records(job, data).inputs
    with seeded_torch(0):
        assert score(space, rows[:3], rows[:3]).rebuilt.sum() >= 2
        assert not score(space, rows[:32], rows[32:]).leaks
