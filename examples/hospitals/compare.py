"""Federated against pooled training on the four hospitals, scored on the same held-out rows.

usage: python examples/hospitals/compare.py FOLDER [--splits N]

FOLDER holds the processed.*.data files of the Heart Disease data set in the UCI Machine Learning Repository, by
Andras Janosi, William Steinbrunn, Matthias Pfisterer and Robert Detrano (CC BY 4.0).
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import tabir

JOB = Path(__file__).with_name("planned.toml")
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
NO_DP = {"privacy.mode": "off"}
# One site that holds every training row.
POOLED = NO_DP | {"federation.sites": 1, "aggregation.method": "plain"}


def hold_out_a_third(source: Path, work: Path, seed: int) -> None:
    """Deals each hospital's lines, unchanged, into its own training file and one shared test file."""
    rng, test, pooled = random.Random(seed), [], []
    for hospital in HOSPITALS:
        lines = (source / f"processed.{hospital}.data").read_text().splitlines()
        rng.shuffle(lines)
        cut = len(lines) // 3
        test += lines[:cut]
        pooled += lines[cut:]
        (work / hospital).write_text("\n".join(lines[cut:]))
    (work / "test").write_text("\n".join(test))
    (work / "pooled").write_text("\n".join(pooled))


def scores_of(work: Path, files: tuple[str, ...], overrides: dict[str, object]) -> dict[str, float]:
    """Trains on the files, and returns the accuracy, the AUC, the log loss and the calibration slope."""
    out = Path(tempfile.mkdtemp(dir=work))
    data = [work / file for file in files]
    result = tabir.simulate(JOB, data, test=work / "test", overrides=overrides, out=out)
    tabir_predict = [sys.executable, "-m", "tabir", "predict", out, work / "test", "--out", out / "risks.csv"]
    subprocess.run(tabir_predict, check=True, capture_output=True)
    risks = pd.read_csv(out / "risks.csv")["probability_yes"]
    is_ill = pd.read_csv(work / "test", header=None).iloc[:, -1] > 0
    slope = LogisticRegression(C=1e6).fit(logit(risks).to_frame(), is_ill).coef_[0, 0]
    return {name: result.summary.metrics[name] for name in ("accuracy", "auc", "loss")} | {"slope": slope}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    arguments, scores = parser.parse_args(), defaultdict(list)
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            hold_out_a_third(arguments.folder, work, seed)
            scores["pooled, no DP"].append(scores_of(work, ("pooled",), POOLED))
            scores["federated, no DP"].append(scores_of(work, HOSPITALS, NO_DP))
            scores["federated, epsilon 3"].append(scores_of(work, HOSPITALS, {}))
    for name, values in scores.items():
        print(f"{name:22}", *(f"{key} {statistics.mean(own[key] for own in values):.3f} " for key in values[0]))


if __name__ == "__main__":
    main()
