"""Small jobs and data, written as a user would write them."""

import textwrap

import numpy as np
import tomli_w
import torch

from tabir_core.data.records import TensorRecords
from tabir_core.job.job import Job

# Neither DP nor masking, so that results are exact. Tests switch each on where it matters.
BASE = {
    "model": {"factory": "linear"},
    "data": {"shape": [4], "classes": 3},
    "training": {"rounds": 2},
    "federation": {"sites": 3},
    "privacy": {"mode": "off"},
    "aggregation": {"method": "plain"},
}
PRIVATE = {"mode": "local"}
MASKED = {"method": "masked"}
REGRESSION = {"classes": None, "outputs": 1}


def write_job(folder, code=None, **tables):
    """`tables` are laid over BASE, with None removing a key. `code` becomes own.py."""
    folder.mkdir(parents=True, exist_ok=True)
    merged = {name: BASE.get(name, {}) | tables.get(name, {}) for name in BASE | tables}
    content = {
        name: {key: value for key, value in table.items() if value is not None} for name, table in merged.items()
    }
    (folder / "job.toml").write_text(tomli_w.dumps(content))
    if code:
        (folder / "own.py").write_text("import torch\nfrom torch import nn\nimport tabir\n" + textwrap.dedent(code))
    return folder / "job.toml"


def make_job(folder, code=None, **tables):
    return Job.load(write_job(folder, code, **tables))


def blobs(rows, seed=0, features=4, classes=3):
    """Classes that a linear model can tell apart."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return TensorRecords(
        2 * torch.eye(classes, features)[labels] + 0.5 * torch.randn(rows, features, generator=generator), labels
    )


def blob_sites(*sizes):
    return [blobs(rows, seed) for seed, rows in enumerate(sizes)]


def save(path, records):
    np.savez(path, x=records.inputs.numpy(), y=records.targets.numpy())
    return path
