import stat

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from support.audits import simulate
from support.commands import tabir
from support.jobs import MASKED, blobs, save, write_job
from tabir_core.tensors import unpack
from tabir_server.captures import Captures, spans


@pytest.fixture
def data(tmp_path):
    return save(tmp_path / "all.npz", blobs(31))


def test_nothing_is_captured_by_default(tmp_path, data):
    assert not (simulate(write_job(tmp_path), data) / "captures").exists()


def test_a_capture_is_what_moved_the_model_and_is_private(tmp_path, data):
    run = simulate(write_job(tmp_path), data, "--capture")
    captures = Captures(run)
    last = captures[2]

    assert list(captures) == [1, 2]
    assert last.weights == {"site-0": 11, "site-1": 10, "site-2": 10}
    assert_close(sum(last.singles[site] * (weight / 31) for site, weight in last.weights.items()), last.mean)
    moved = unpack(last.broadcast)["weights"] + unpack(unpack(last.mean)["strategy"])["delta"]
    assert_close(dict(moved), load_file(run / "model.safetensors"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in captures.folder.iterdir()} == {0o600}
    assert stat.S_IMODE(captures.folder.stat().st_mode) == 0o700


def test_under_masking_there_is_only_the_sum(tmp_path, data):
    run = simulate(write_job(tmp_path, aggregation=MASKED), data, "--capture-round", 2)
    (file,) = (run / "captures").glob("round-*")

    assert list(Captures(run)) == [2]
    assert {name.split("/")[0] for name in load_file(file)} == {"broadcast", "mean"}


def test_capturing_changes_nothing(tmp_path, data):
    one, two = (
        simulate(write_job(tmp_path / name), data, *options) for name, options in [("a", []), ("b", ["--capture"])]
    )

    assert all(
        map(torch.equal, load_file(one / "model.safetensors").values(), load_file(two / "model.safetensors").values())
    )


def test_a_round_past_the_last_is_refused(tmp_path, data):
    result = tabir("simulate", write_job(tmp_path), "--data", data, "--out", tmp_path / "run", "--capture-round", 3)

    assert (result.status, "past the job's last round, 2" in result.err) == (2, True)


def test_rounds_are_named_in_spans():
    assert (spans({7, 1, 2, 3}), spans({4})) == ("rounds 1 to 3, 7", "round 4")
