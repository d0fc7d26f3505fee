import numpy as np
import pytest
import torch
from torch.testing import assert_close

from support.jobs import make_job
from tabir_core.data.facts import infer
from tabir_core.errors import InputError
from tabir_ingest.loading import load_records

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.array([0, 1, 2, 0, 1, 2])
UNDECLARED = {"shape": None, "classes": None}


def arrays(folder, data=None, **content):
    np.savez(folder / "data.npz", **content)
    return load_records(make_job(folder, data=data or {}), folder / "data.npz")


@pytest.mark.parametrize(
    ("content", "scale"),
    [
        ({"x": X, "y": Y}, 1),
        ({"x": X.astype(np.uint8), "y": Y.astype(np.uint8)}, 1 / 255),
        ({"X": np.asfortranarray(X.astype(">f4")), "Y": Y[:, None].astype(">i2")}, 1),
    ],
)
def test_floats_stay_as_they_are_and_bytes_are_scaled(tmp_path, content, scale):
    batch = arrays(tmp_path, **content).take(torch.tensor([5, 0]))

    assert_close(batch.inputs, torch.from_numpy(X[[5, 0]]) * scale)
    assert_close(batch.targets, torch.tensor([2, 0]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": X, "y": Y}, "arrays named x and y, but has images, y"),
        ({"x": X, "y": Y[:5]}, "one row for each record"),
        ({"x": X[:0], "y": Y[:0]}, "has no records"),
        ({"x": X[:, :3], "y": Y}, r"shape \[3\], but data.shape is \[4\]"),
        ({"x": np.where(X == 17, np.nan, X), "y": Y}, "record 4 holds NaN"),
        ({"x": X, "y": Y + 1}, "record 2 has a label outside 0 to 2"),
        ({"x": X, "y": Y - 1}, "record 0 has a negative label"),
        ({"x": X, "y": Y.astype(float)}, "Store classes as integers"),
        ({"x": X, "y": Y.astype(str)}, "must be numeric"),
        ({"x": X.astype(object), "y": Y}, "cannot be read as numeric arrays"),
    ],
)
def test_bad_arrays_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        arrays(tmp_path, **content)


def test_facts_are_inferred_over_all_files_and_declared_ones_stand(tmp_path):
    sources = [arrays(tmp_path, UNDECLARED, x=X - 0.5, y=Y), arrays(tmp_path, UNDECLARED, x=X, y=2 * Y)]
    found = infer(make_job(tmp_path, data=UNDECLARED), sources)
    assert (found.shape, found.classes, found.range, found.outputs) == ([4], 5, [-1, 23], None)
    assert infer(make_job(tmp_path, data={"classes": 9}), sources).classes == 9
    numbers = [arrays(tmp_path, UNDECLARED, x=X, y=X[:, :2])]
    assert infer(make_job(tmp_path, data=UNDECLARED), numbers).outputs == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "torch.utils.data.DataLoader(ITEMS, sampler=torch.utils.data.WeightedRandomSampler([1, 9], 2))",
            "Give its dataset",
        ),
        ("iter(ITEMS)", "a dataset with a length"),
        ("[x for x, _ in ITEMS]", "each item must be a pair"),
        ("[{'pixels': x, 'kind': y} for x, y in ITEMS]", "set data.label .* pixels, kind"),
        ("[(x, 'cat') for x, _ in ITEMS]", "each target must be a number"),
        ("ITEMS * 128 + [(torch.zeros(5), 0)]", "differ in shape"),
        ("open(path / 'gone')", r"own.py, line 5\): FileNotFoundError"),
    ],
)
def test_a_loader_that_returns_the_wrong_thing(tmp_path, body, message):
    code = f"ITEMS = [(torch.zeros(4), 0), (torch.ones(4), 1)]\ndef load(path): return {body}"
    with pytest.raises(InputError, match=message):
        load_records(make_job(tmp_path, code, data={"loader": "own.py:load"}), tmp_path)
