"""A made-up table of patients' visits, and the ways in which people save one."""

import csv
import io

import numpy as np
import pandas as pd

from support.commands import tabir


def visits(rows=600, seed=0, visits_each=1):
    """`outcome` follows `pressure` and `ward`, and `cost` follows `age`."""
    rng = np.random.default_rng(seed)
    pressure, ward, age = (
        rng.normal(130, 15, rows).round(1),
        rng.choice(["007", "070", "700"], rows),
        rng.integers(18, 91, rows),
    )
    is_ill = (pressure - 130) / 5 + 2 * (ward == "007") - 0.7 + rng.logistic(0, 0.4, rows) > 0
    return pd.DataFrame(
        {
            "Patient ID": [f"P{seed}-{at // visits_each:05d}" for at in range(rows)],
            "age": age.astype(str),
            "pressure": np.where(rng.random(rows) < 0.05, "", pressure.astype(str)),
            "ward": ward,
            "region": rng.choice(["NA", "EU", "Zürich"], rows),
            "seen": (np.datetime64("2019-01-01") + rng.integers(900, size=rows)).astype(str),
            "notes": [f"came in on day {at}, feeling unwell" for at in range(rows)],
            "cost": (50 * age + rng.normal(0, 100, rows)).round(2).astype(str),
            "outcome": np.where(is_ill, "ill", "well"),
        }
    )


def write(path, table, separator=",", encoding="utf-8", above=()):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([*above, table.columns, *table.to_numpy()])
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def started(folder, data, label="outcome", *options):
    """`tabir init`, and the review."""
    result = tabir("init", folder, "--data", data, "--label", label, *options)
    assert result.status == 0, result.err
    schema = folder / "schema.toml"
    schema.write_text(schema.read_text().replace("reviewed = false", ""))
    return folder / "job.toml"
