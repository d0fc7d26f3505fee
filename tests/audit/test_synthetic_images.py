"""`tabir audit synthetic` on images, and the measures that it adds."""

import json

import numpy as np
import pytest
from scipy import linalg, ndimage
from scipy.spatial.distance import cdist

from support.commands import tabir
from support.scenes import scenes, stored
from tabir_audit.images import as_pixels
from tabir_audit.synthetic.images.fidelity import frechet, within_reach
from tabir_audit.synthetic.images.likeness import Likeness

TRAIN, HOLDOUT, FRESH = (scenes(seed, 160) for seed in range(3))


@pytest.fixture
def audit(tmp_path):
    def run(synthetic, *options, holdout=HOLDOUT):
        files = {"synthetic.npz": synthetic, "train": TRAIN, "holdout.npz": holdout}
        for name, arrays in files.items():
            options += (f"--{name.removesuffix('.npz')}", stored(tmp_path / name, **arrays))
        result = tabir("audit", "synthetic", *options, "--out", tmp_path / "out")
        if result.status == 0:
            result.found = json.loads((tmp_path / "out/audit.json").read_text())
            result.details = result.found["details"]
        return result

    return run


def test_fresh_images_leak_nothing_and_teach_what_their_labels_say(audit):
    result = audit({"x": FRESH["x"] / 255, "y": 1 - FRESH["y"]})
    accuracy = {who: each["accuracy"]["share"] for who, each in result.details["utility"].items()}

    assert result.found["verdict"] == "no leak found"
    assert result.details["near_copies"]["train_rows"] == 0
    assert accuracy["synthetic"] < 0.15 < accuracy["guessing"] == 0.5 < 0.85 < accuracy["real"]


def test_shifted_and_noisy_copies_leak_and_are_named(audit):
    noise = np.random.default_rng(0).normal(0, 6, (60, 1, 16, 16))
    copies = ndimage.shift(TRAIN["x"][:60], (0, 0, 1, -1), order=0, mode="nearest") + noise
    result = audit({"x": np.concatenate([as_pixels(copies), FRESH["x"][:100]])})
    near, exposed = result.details["near_copies"], result.details["most_exposed"]

    assert (result.found["verdict"], result.details["utility"]) == ("leaks", None)
    assert (result.details["copies"]["train_rows"], near["holdout_rows"], near["beyond_chance"]) == (0, 0, True)
    assert near["first_train_rows"] == sorted(f"{y}/{at:04}.png" for at, y in enumerate(TRAIN["y"][:60]))
    assert all(each["row"].endswith(f"{each['closest_synthetic_row']:04}.png") for each in exposed)


def test_a_generator_of_one_blank_image_covers_nothing(audit):
    result = audit({"x": np.zeros((30, 16, 16), np.uint8)})
    fidelity = result.details["fidelity"]

    assert result.found["verdict"] == "no leak found"
    assert fidelity["synthetic"]["recall"]["share"] == 0 < 0.5 < fidelity["holdout"]["recall"]["share"]


@pytest.mark.parametrize(
    ("options", "holdout", "message"),
    [
        ([], {"x": TRAIN["x"] / 255}, "160 of the 160 images"),
        ([], scenes(1, 15), "has 15 images, and the audit needs at least 20"),
        (["--label", "ill"], HOLDOUT, "are for tables"),
        (["--reference", __file__], HOLDOUT, "neither an .npz file nor a folder"),
    ],
)
def test_bad_input_is_named(audit, options, holdout, message):
    result = audit(FRESH, *options, holdout=holdout)

    assert result.status == 2
    assert message in " ".join(result.err.split())


@pytest.mark.parametrize(("channels", "side"), [(1, 24), (3, 48)])
def test_an_original_is_found_through_a_mirror_and_part_of_a_pixel(channels, side):
    x = scenes(0, 200, channels, side)["x"]
    moved = ndimage.shift(x[:30, ..., ::-1], (0, 0, 1.5, -1), mode="nearest")
    distances, positions = Likeness(x[100:]).closest(moved, x)

    assert positions[:, 0].tolist() == list(range(30))
    assert (distances[:, 0] < distances[:, 1] / 5).all()


def test_fidelity_agrees_with_the_textbook_formulas():
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=(80, 4)) @ rng.normal(size=(4, 4)), rng.normal(1, 1, (90, 4))
    a, b = np.cov(one.T), np.cov(other.T)
    expected = np.sum((one.mean(0) - other.mean(0)) ** 2) + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)

    assert frechet(one, other) == pytest.approx(expected)
    assert within_reach(one, other) == (cdist(one, other) <= np.sort(cdist(other, other))[:, 3]).any(1).tolist()
