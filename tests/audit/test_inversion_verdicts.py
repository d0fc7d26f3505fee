"""An audit that was blind, or was given the wrong records, does not pass. No run here has noise, so all repeat."""

import pytest
import torch

from support.audits import DIGITS, audit, digits, simulate
from support.commands import tabir
from support.jobs import PRIVATE, make_job, save, write_job
from tabir_audit.inversion.evaluation import Evaluator
from tabir_audit.inversion.scoring import score
from tabir_audit.inversion.sites import most_exposed
from tabir_audit.spaces.table import Table
from tabir_core.data.records import Joined, TensorRecords
from tabir_core.job.job import Job
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import Tensors
from tabir_server.captures import Capture
from tabir_simulation.subject import Subject

BRIEF = ["--iterations", 1, "--restarts", 1]
ALONE = {"federation": {"sites": 1}}
ONCE = {"rounds": 1}
TABLE = {"schema": "schema.toml", "label": "ill", "shape": None, "classes": None}
KIND = '{type="category", values=["a", "b", "c"]}'
DOSE = '{type="number", min=0, max=100}'


def table_job(folder, columns, **tables):
    lines = [f"c{at} = {column}" for at, column in enumerate(columns)]
    (folder / "schema.toml").write_text("\n".join(["[columns]", *lines, 'ill = {type="category", values=["n", "y"]}']))
    return write_job(folder, data=TABLE, **ALONE, **tables)


def write_rows(path, rows):
    header = [f"c{at}" for at in range(len(rows[0]))]
    lines = [[*header, "ill"], *([*map(str, row), "ny"[at % 2]] for at, row in enumerate(rows))]
    path.write_text("".join(",".join(line) + "\n" for line in lines))
    return path


def table_space(folder, columns):
    return Table(Job.load(table_job(folder, columns)).schema, ["ill"])


def test_of_rows_within_the_tolerance_the_nearest_is_the_match(tmp_path):
    space = table_space(tmp_path, [KIND, DOSE])
    rows = space.encode(torch.tensor([[0, 50 + at / 4] for at in range(5)]))

    assert [int(score(space, row[None], rows).positions) for row in rows] == [0, 1, 2, 3, 4]


def test_rows_far_from_a_guess_do_not_make_it_lucky(tmp_path):
    space = table_space(tmp_path, [KIND] * 3 + [DOSE])
    # The nearest rows have this one's categories and other doses. Thousands more have nothing of it.
    near, far = [[0, 0, 0, 60 + at / 2] for at in range(64)], [[1, 1, 2, 90.0]] * 2000
    rows = space.encode(torch.tensor([[0, 0, 0, 33.3], *near, *far]))
    stranger = space.encode(torch.tensor([[0, 0, 0, 70.2]]))

    with seeded_torch(0):
        assert score(space, rows[:1], rows).leaks
        assert not score(space, stranger, rows).leaks


@pytest.mark.parametrize(("optimizer", "batch"), [("sgd", 1), ("sgd", 3), ("adam", 1)])
def test_a_common_row_that_the_update_bears_out_is_rebuilt(tmp_path, optimizer, batch):
    training = ONCE | {"local_steps": 1, "batch_size": batch, "optimizer": optimizer}
    job = table_job(tmp_path, [KIND] * 3, model={"factory": "mlp"}, training=training)
    data = write_rows(tmp_path / "rows.csv", [[a, b, c] for a in "abc" for b in "abc" for c in "abc"])
    found = audit("inversion", simulate(job, data, "--capture"), "--truth", data, *BRIEF)

    assert (found["verdict"], found["attacks"]["linear"]["rebuilt"]) == ("leaks", batch)


def test_the_control_has_the_jobs_dropout_which_is_not_blamed_on_the_truth(tmp_path):
    code = "def build():\n    return nn.Sequential(nn.Flatten(), nn.Tanh(), nn.Dropout(0.8), nn.Linear(64, 10))"
    job = write_job(tmp_path, code, **ALONE, model={"factory": "own.py:build"}, data=DIGITS, training=ONCE)
    data = save(tmp_path / "truth.npz", digits(0, 2))
    run = simulate(job, data, "--capture")
    found = audit("inversion", run, "--truth", data, "--job", job, "--iterations", 60, "--restarts", 1)

    assert (found["verdict"], found["must_leak"]["leaked"], found["caveat"]) == ("inconclusive", False, "")


def test_the_control_has_the_jobs_adam_which_hides_numbers(tmp_path):
    job = table_job(tmp_path, [DOSE] * 6, training=ONCE | {"optimizer": "adam"})
    data = write_rows(tmp_path / "rows.csv", [[31, 62, 43, 58, 35, 66], [64, 38, 57, 33, 69, 41]])
    found = audit("inversion", simulate(job, data, "--capture"), "--truth", data, *BRIEF)

    assert (found["verdict"], found["must_leak"]["leaked"]) == ("inconclusive", False)


def test_failing_on_one_undefended_record_is_inconclusive_even_if_the_control_passes(tmp_path, monkeypatch):
    real = Evaluator.must_leak

    def lucky(*arguments):
        control, found = real(*arguments)
        return control.model_copy(update={"leaked": True}), found

    monkeypatch.setattr(Evaluator, "must_leak", lucky)
    job = table_job(tmp_path, [DOSE] * 6, training=ONCE | {"optimizer": "adam"})
    data = write_rows(tmp_path / "rows.csv", [[31, 62, 43, 58, 35, 66]])
    found = audit("inversion", simulate(job, data, "--capture"), "--truth", data, *BRIEF)

    assert (found["verdict"], "is of one record" in found["caveat"]) == ("inconclusive", True)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A run whose sites have 200, 200 and 1 records, and their files."""
    folder = tmp_path_factory.mktemp("uneven")
    files = [save(folder / f"{start}.npz", digits(start, stop)) for start, stop in ((1, 201), (201, 401), (0, 1))]
    job = write_job(folder, data=DIGITS, training=ONCE)
    return simulate(job, files[0], "--data", files[1], "--data", files[2], "--capture"), files


def test_the_smallest_site_is_attacked_and_the_others_are_named(uneven):
    run, files = uneven
    found = audit("inversion", run, *(part for file in files for part in ("--truth", file)), *BRIEF)

    assert (found["verdict"], found["details"]["site"]) == ("leaks", "site-2")
    assert "Not attacked: site-0, site-1" in found["headline"]


@pytest.mark.parametrize(
    ("privacy", "spans", "site"),
    [
        ({}, [(0, 346)], "site-2"),
        ({}, [(0, 128), (128, 343)], "site-0"),
        ({}, [(128, 346)], "site-2"),
        ({}, [(128, 343)], "site-1"),
        (PRIVATE, [(0, 346)], "site-2"),
        (PRIVATE, [(0, 128), (128, 343)], "site-0"),
    ],
)
def test_sizes_alone_show_which_sites_the_truth_covers(tmp_path, privacy, spans, site):
    job = make_job(tmp_path, data=DIGITS, privacy=privacy)
    rows = dict(zip(["site-0", "site-1", "site-2"], [130, 220, 3] if privacy else [128, 215, 3], strict=True))
    subject = Subject(job, None, None, {1: Capture(1, Tensors(), Tensors(), rows, {})})

    assert most_exposed(subject, 1, Joined([digits(*span) for span in spans])) == site


@pytest.mark.parametrize(("size", "caveat"), [(100, "100 records, but site-2 holds 1"), (201, "not in --truth")])
def test_a_wrong_truth_that_is_larger_than_the_update_is_inconclusive(uneven, tmp_path, size, caveat):
    others = digits(500, 900)
    unlike = (others.targets != 0).nonzero()[:size, 0]
    wrong = save(tmp_path / "wrong.npz", TensorRecords(others.inputs[unlike], others.targets[unlike]))
    found = audit("inversion", uneven[0], "--truth", wrong, "--site", "site-2", *BRIEF)

    assert (found["verdict"], caveat in found["caveat"]) == ("inconclusive", True)


def test_someone_elses_digit_of_the_same_class_is_no_leak(uneven, tmp_path):
    other = digits(10, 11)  # a zero, as is the site's own
    found = audit("inversion", uneven[0], "--truth", save(tmp_path / "other.npz", other), *BRIEF)

    assert found["attacks"]["linear"]["psnr"] > found["baseline"]["psnr"] + 4
    assert found["verdict"] == "inconclusive"


def test_many_records_without_dp_do_not_pass_the_gate(uneven, tmp_path):
    run, files = uneven
    result = tabir("audit", "inversion", run, "--truth", files[0], "--out", tmp_path, "--fail-on-leak", *BRIEF)

    assert (result.status, result.out.startswith("Inconclusive.")) == (1, True)
    assert "mixes 200 records" in " ".join(result.out.split())
