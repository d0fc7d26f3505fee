"""Small images and text for the audits, and their results as a user reads them."""

import json
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from support.commands import tabir
from tabir_core.data.records import TensorRecords

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = {"shape": [8, 8], "classes": 10, "range": [0, 1]}
QUICK = ["--iterations", 120, "--restarts", 2]


def digits(start, stop):
    data = load_digits()
    return TensorRecords(torch.tensor(data.images[start:stop] / 16).float(), torch.tensor(data.target[start:stop]))


def simulate(job, data, *options):
    result = tabir("simulate", job, "--data", data, "--out", job.parent / "run", "--workers", 1, *options)
    assert result.status == 0, result.err
    return job.parent / "run"


def audit(kind, subject, *options):
    """audit.json, with the page under `page`."""
    out = subject.parent / f"audit-{kind}"
    result = tabir("audit", kind, subject, *options, "--out", out)
    assert result.status == 0, result.err
    return json.loads((out / "audit.json").read_text()) | {"page": (out / "report.html").read_text(), "out": out}
