"""Federated against pooled training on the four hospitals, scored on the same held-out rows.

usage: python examples/hospitals/compare.py FOLDER [--splits N]

FOLDER holds the processed.*.data files of the Heart Disease data set in the UCI Machine Learning Repository, by
Andras Janosi, William Steinbrunn, Matthias Pfisterer and Robert Detrano (CC BY 4.0).
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

JOB = Path(__file__).with_name("job.toml")
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
NO_DP = ["privacy.mode=off"]
# The same steps on one site that holds every training row.
POOLED = [*NO_DP, "federation.sites=1", "aggregation.method=plain", "training.batch_size=256"]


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


def accuracy(work: Path, files: tuple[str, ...], overrides: list[str]) -> float:
    out = Path(tempfile.mkdtemp(dir=work))
    options = [f"--data={work / file}" for file in files] + [f"--set={override}" for override in overrides]
    command = [sys.executable, "-m", "tabir", "simulate", str(JOB), *options, f"--test={work / 'test'}", f"--out={out}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(json.loads((out / "summary.json").read_text())["metrics"]["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    arguments, scores = parser.parse_args(), defaultdict(list)
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            hold_out_a_third(arguments.folder, work, seed)
            scores["pooled, no DP"].append(accuracy(work, ("pooled",), POOLED))
            scores["federated, no DP"].append(accuracy(work, HOSPITALS, NO_DP))
            scores["federated, epsilon 3"].append(accuracy(work, HOSPITALS, []))
    for name, values in scores.items():
        print(f"{name:22} {statistics.mean(values):.3f}   by split: {' '.join(f'{value:.3f}' for value in values)}")


if __name__ == "__main__":
    main()
