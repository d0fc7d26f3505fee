import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit

from tabir_core.job.job import Job
from tabir_ingest.loading import load_records

COLUMNS = {
    "age": {"type": "integer", "min": 0, "max": 120},
    # Skewed, with gaps, and with bounds that are far too wide.
    "income": {"type": "number", "min": 0.0, "max": 1e10},
    "left": {"type": "number", "min": -3.0, "max": 3.0},
    "right": {"type": "number", "min": -3.0, "max": 3.0},
    "ward": {"type": "category", "values": ["a", "b", "<c>"]},
    "seen": {"type": "datetime", "min": "2019-01-01", "max": "2023-01-01"},
}
LABELS = {
    "ill": {"type": "category", "values": ["no", "yes"]},
    "rare": {"type": "category", "values": ["no", "yes"]},
    "grade": {"type": "category", "values": ["low", "middle", "high"]},
    "cost": {"type": "number", "min": -1e7, "max": 1e7},
}


def patients(rows, seed=0):
    """Every label follows `score`, in which `left` and `right` matter only together and `seen` not at all."""
    rng = np.random.default_rng(seed)
    age, income, ward = rng.integers(18, 91, rows), rng.lognormal(10, 1, rows), rng.choice(["a", "b", "<c>"], rows)
    left, right = rng.uniform(-1.7, 1.7, (2, rows))
    score = ((age - 54) / 21) ** 2 - 1 + (np.log(income) - 10) + 1.5 * (ward == "b") - 0.5 + left * right
    chances = np.exp(score[:, None] * [-1, 0, 1])
    grade = (chances.cumsum(1) / chances.sum(1, keepdims=True) < rng.random((rows, 1))).sum(1)
    return pd.DataFrame(
        {
            "age": age,
            "income": np.where(rng.random(rows) < 0.03, np.nan, income.round(2)),
            "left": left.round(3),
            "right": right.round(3),
            "ward": ward,
            "seen": np.datetime64("2019-01-01") + rng.integers(1400, size=rows),
            "ill": np.where(rng.random(rows) < expit(score), "yes", "no"),
            "rare": np.where(rng.random(rows) < expit(1.5 * score - 6.5), "yes", "no"),
            "grade": np.array(["low", "middle", "high"])[grade],
            "cost": (5000 + 300 * (score + rng.normal(0, 0.5, rows))).round(2),
            "score": score,
        }
    )


class Study:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.data, self.test = folder / "rows.csv", folder / "test.csv"

    def write(self, label, rows=6000, columns=COLUMNS, table=None, **tables):
        """Writes the files, and returns the job's."""
        labels = [label] if isinstance(label, str) else label
        (patients(rows) if table is None else table).to_csv(self.data, index=False)
        schema = {"columns": columns | {name: LABELS[name] for name in labels}}
        (self.folder / "schema.toml").write_text(tomli_w.dumps(schema))
        content = {"data": {"schema": "schema.toml", "label": label}, "federation": {"sites": 3}}
        content |= {name: content.get(name, {}) | own for name, own in tables.items()}
        (self.folder / "job.toml").write_text(tomli_w.dumps(content))
        return self.folder / "job.toml"

    def load(self, label, **options):
        job = Job.load(self.write(label, **options))
        return job, load_records(job, self.data)

    patients = staticmethod(patients)


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)
