"""The GAN on Fashion-MNIST: how well its images teach a classifier, what they leak, and their fingerprints.

Given a folder, it leaves the images and the reports there.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import fashion
from benchmarks.harness import tabir, workspace

CASES = {
    "open-0": ["--no-privacy"],
    "open-1": ["--no-privacy", "--seed", 1],
    "open-2": ["--no-privacy", "--seed", 2],
    "epsilon-10": ["--epsilon", 10],
    "epsilon-1": ["--epsilon", 1],
}


def audit(kind: str, out: Path, *options: object) -> dict[str, Any]:
    tabir("audit", kind, *options, "--out", out)
    return json.loads((out / "audit.json").read_text())


def generators(folder: Path) -> None:
    real = ["--train", folder / "train.npz", "--holdout", folder / "t10k.npz"]
    for name, options in CASES.items():
        began, made = time.monotonic(), folder / f"{name}.npz"
        memory = tabir("synthesize", folder / "train.npz", *options, "--out", made)
        print(f"{name}: {time.monotonic() - began:.0f} s, {memory:.0f} MB", flush=True)
        if "--seed" not in options:
            found = audit("synthetic", folder / f"audit-{name}", "--synthetic", made, *real)
            scores = {who: round(own["accuracy"]["share"], 3) for who, own in found["details"]["utility"].items()}
            highest = max(attack["auc"] for attack in found["attacks"].values())
            print(f"  accuracy {scores}; {found['verdict']}, highest AUC {highest:.3f}", flush=True)


def fingerprints(folder: Path) -> None:
    seeds = [part for name in CASES if "open" in name for part in ("--generator", folder / f"{name}.npz")]
    found = audit("fingerprint", folder / "fingerprints", "--real", folder / "t10k.npz", *seeds)
    print(json.dumps({"attacks": found["attacks"], **found["details"]}))
    other = ["--generator", folder / "train.npz"]
    found = audit("fingerprint", folder / "real-against-real", "--real", folder / "t10k.npz", *other)
    print(f"real against real: AUC {found['attacks']['fingerprint']['auc']:.3f}, {found['verdict']}")


def main() -> None:
    with workspace() as scratch:
        (folder := Path(sys.argv[1]) if sys.argv[1:] else scratch).mkdir(parents=True, exist_ok=True)
        for part in ("train", "t10k"):
            x, y = fashion.as_published(part)
            np.savez(folder / f"{part}.npz", x=x, y=y)
        generators(folder)
        fingerprints(folder)


if __name__ == "__main__":
    main()
