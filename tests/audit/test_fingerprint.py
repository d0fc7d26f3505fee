"""`tabir audit fingerprint`, on generators whose patterns are known."""

import csv
import json

import numpy as np
import pytest

from support.commands import repeated, tabir
from support.scenes import generated, scenes, stored
from tabir_audit.fingerprint.traces import middle, noise, spectrum

REAL = scenes(0, 500)


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(generators, *options, real=REAL):
        named = [
            f"{name}={stored(tmp_path / f'{at}.npz', **made)}" for at, (name, made) in enumerate(generators.items())
        ]
        options += ("--real", stored(tmp_path / "real.npz", **real), *repeated("--generator", named))
        result = tabir("audit", "fingerprint", *options, "--out", "out")
        result.err = " ".join(result.err.split())
        if result.status == 0:
            result.found = json.loads((tmp_path / "out/audit.json").read_text())
            result.main, result.details = result.found["attacks"]["fingerprint"], result.found["details"]
            result.page, answers = (tmp_path / "out/report.html").read_text(), tmp_path / "out/answers.csv"
            result.rows = list(csv.DictReader(answers.read_text().splitlines())) if answers.exists() else None
        return result

    return run


def test_new_images_are_traced_to_their_generators(audit, tmp_path):
    generators = {name: generated(at, 10 + at, 500) for at, name in enumerate(["a", "<b>", "@c"])}
    new = [scenes(20, 40), *(generated(at, 21 + at, 40) for at in range(3))]
    stranger = (generated(0, 30, 40)["x"] + np.random.default_rng(0).normal(0, 8, (40, 1, 16, 16))) / 255
    stored(tmp_path / "new", np.concatenate([*(each["x"] for each in new), REAL["x"][:1]]))
    result = audit(generators, "--images", "new", "--images", stored(tmp_path / "odd.npz", stranger))
    said = np.array([row["generator"] or row["answer"] for row in result.rows])

    assert result.found["verdict"] == "leaks"
    assert min(result.main["auc"], result.main["attribution"]["share"]) > 0.95
    assert (said[:160].reshape(4, 40).T == ["real", "a", "<b>", "'@c"]).mean(0).min() >= 0.8
    assert (said[161:] == "unknown").mean() > 0.8
    assert [row["image"] for row in result.rows if row["among_samples"] == "yes"] == ["0160.png"]
    assert "&lt;b&gt;" in result.page
    # The patterns have nothing in common, so one that was truly left out is far harder to tell from real.
    assert max(each["auc"] for each in result.details["open_set"].values()) < 0.85
    assert result.details["robustness"]["resized_50"]["as_learnt"]["auc"] < result.main["auc"] - 0.05


def test_real_images_stay_at_chance_whatever_their_format_repeats_and_mix(audit, tmp_path):
    other = scenes(1, 1200)
    mostly_ones = np.flatnonzero(other["y"] | (np.arange(1200) < 160))
    x, y = (np.concatenate([each[mostly_ones]] * 3) for each in other.values())
    result = audit({"other": {"x": x / 255, "y": y}}, "--images", "real.npz")

    assert result.found["verdict"] == "no leak found"
    assert result.main["auc_interval"][0] < 0.5 < result.main["auc_interval"][1]
    assert sum(result.details["images"].values()) == 250 + (y == 0).sum() // 3
    assert {(row["answer"], row["chance_generated"]) for row in result.rows} == {("cannot tell", "")}


def test_generators_with_the_same_average_are_told_apart_and_a_stranger_is_caught(audit):
    def grainy(generator):
        """Its noise is any mix of a few patterns of its own, so it averages to nothing."""
        made, rng = scenes(1 + generator, 500), np.random.default_rng(generator)
        grain = np.tensordot(rng.normal(size=(500, 12)), rng.normal(0, 2.5, (12, 1, 16, 16)), 1)
        return made | {"x": (made["x"] + grain) / 255}

    result = audit({name: grainy(at) for at, name in enumerate("abc")})

    assert result.main["attribution"]["share"] > 0.95
    assert min(each["called_unknown"]["share"] for each in result.details["open_set"].values()) > 0.7


def test_generators_that_are_alike_are_not_named(audit, tmp_path):
    options, twins = {"count": 100, "channels": 3}, ("one", "other")
    new = stored(tmp_path / "new.npz", **generated(0, 9, **options))
    generators = {name: generated(0, 1 + at, **options) for at, name in enumerate(twins)}
    result = audit(generators, "--images", new, real=scenes(0, **options))

    assert {row["generator"] for row in result.rows if row["answer"] == "generated"} == {"cannot tell"}
    assert result.details["open_set"]["one"]["called_unknown"] is result.main["tpr_at_fpr"]["0.01"] is None
    assert audit({"one": generators["one"]}, real=scenes(0, **options)).rows is None


@pytest.mark.parametrize(
    ("generators", "options", "message"),
    [
        ({"a": REAL | {"x": REAL["x"] / 255}}, [], "500 of the 500 images"),
        ({"a": scenes(1, 90)}, ["--generator", "b=0.npz"], "90 of the 90 images"),
        ({"a": {"x": scenes(1, 3)["x"].repeat(40, 0)}}, [], "has 3 distinct images. Give at least 80"),
        ({"a": scenes(1, 90) | {"y": np.full(90, 7)}}, [], "0 images each in the same classes"),
        ({"a": scenes(1, 90, side=20)}, [], "the same size and channels"),
        ({"Real": scenes(1, 90)}, [], "'Real' is taken"),
        ({}, ["--generator", "mine"], "Give NAME=FILE"),
        ({}, ["--generator", "mine=lost.npz"], "lost.npz does not exist"),
    ],
)
def test_bad_input_is_named(audit, generators, options, message):
    result = audit(generators, *options)

    assert result.status == 2
    assert message in result.err


def test_a_pattern_that_repeats_survives_the_tiling_of_a_large_image():
    stripes = np.tile(np.uint8([100, 120]), (1, 1, 100, 50))
    grain, waves = noise(middle(stripes))[0, 0], spectrum(middle(stripes))[0, 0]

    assert grain[:, 2:-2] == pytest.approx(np.tile([-40 / 3, 40 / 3], (32, 14)), abs=1e-3)
    assert np.argwhere(waves > 0.01).tolist() == [[0, 0], [0, 16]]
