"""A small clinic, with one column of every awkward kind."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support.commands import tabir

SCHEMA = """
[columns]
patient = { type = "id" }
age = { type = "integer", min = 0, max = 100 }
ward = { type = "category", values = ["007", "012", "120", "999"] }
bill = { type = "number", min = 0, max = 100000 }
seen = { type = "datetime", min = 2020-01-01, max = 2023-12-31 }
ill = { type = "category", values = { no = [0], yes = [1, 2] } }
"""
MARKER = "zq-marker"


def patients(rows, seed=0):
    """Illness follows age, and the ward follows illness. Bills are skewed, with a flat fee and gaps."""
    rng = np.random.default_rng(seed)
    age = rng.integers(20, 80, rows)
    ill = rng.random(rows) < np.where(age >= 50, 0.8, 0.1)
    bill = np.where(rng.random(rows) < 0.3, 249.99, rng.lognormal(6, 1, rows).round(2))
    return pd.DataFrame(
        {
            "patient": [f"{MARKER}-{seed}-{row}" for row in range(rows)],
            "age": age,
            "ward": np.where(rng.random(rows) < 0.2, "120", np.where(ill, "007", "012")),
            "bill": np.where(rng.random(rows) < 0.2, np.nan, bill),
            "seen": np.datetime64("2021-01-01") + rng.integers(0, 365, rows),
            "ill": ill.astype(int),
        }
    )


@dataclass
class Clinic:
    folder: Path
    rows: pd.DataFrame
    marker = MARKER
    patients = staticmethod(patients)

    def __post_init__(self):
        self.data, self.schema = self.folder / "clinic.csv", self.folder / "schema.toml"
        self.run, self.out = self.folder / "run", self.folder / "made.csv"
        self.rows.to_csv(self.data, index=False)
        self.schema.write_text(SCHEMA)

    def synthesize(self, *options):
        return tabir("synthesize", self.data, "--schema", self.schema, "--out", self.out, "--overwrite", *options)

    def made(self, path=None):
        """As text, with "" for a gap."""
        return pd.read_csv(path or self.out, dtype=str, keep_default_na=False)


@pytest.fixture
def clinic(tmp_path, monkeypatch):
    """With rough fits, which are quick."""
    for name, value in {"estimation.ROUGH_ROWS": 200, "estimation.FINAL_ROWS": 3000, "estimation.PASSES": 2}.items():
        monkeypatch.setattr(f"tabir_tasks.synthesis.marginals.{name}", value)
    return Clinic(tmp_path, patients(600))


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """`fitted(method)` is a clinic with its synthetic table and its saved generator."""
    found = {}

    def fit(method):
        if method not in found:
            clinic = Clinic(tmp_path_factory.mktemp(method), patients(8000))
            options = {"marginals": ["--epsilon", 4], "ctgan": ["--no-privacy", "--steps", 200, "--device", "cpu"]}
            result = clinic.synthesize("--method", method, "--save", clinic.run, *options[method])
            assert result.status == 0, result.err
            found[method] = clinic
        return found[method]

    return fit


@pytest.fixture(params=["marginals", "ctgan"])
def each(request, fitted):
    return fitted(request.param)
