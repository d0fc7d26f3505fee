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
    x, y = fashion.as_published("t10k")
    for count in (200, 1000, len(x)):
        np.savez(real := folder / "real.npz", x=x[:count], y=y[:count])
        began, found = time.monotonic(), audit("fingerprint", folder / f"fingerprints-{count}", "--real", real, *seeds)
        details = found["details"]
        unknown = [own["called_unknown"] and own["called_unknown"]["share"] for own in details["open_set"].values()]
        print(f"{count} real: {rates(found['attacks']['fingerprint'])}; left out and called unknown {unknown}")
    print(f"{time.monotonic() - began:.0f} s")
    for name, own in details["robustness"].items():
        print(f"  {name}: {rates(own['as_learnt'])}; after learning again {rates(own['relearnt'])}")
    x, y = fashion.as_published("train")
    np.savez(floats := folder / "floats.npz", x=x[:10_000] / 255, y=y[:10_000])
    found = audit("fingerprint", folder / "real-against-real", "--real", real, "--generator", floats)
    print(f"real against real: AUC {found['attacks']['fingerprint']['auc']:.3f}, {found['verdict']}", flush=True)


def rates(found: dict[str, Any]) -> str:
    accused, right = (found[name] and found[name]["share"] for name in ("real_accused", "attribution"))
    return f"AUC {found['auc']:.3f}, real called generated {accused}, right generator {right}"


def copies(folder: Path) -> None:
    """Stand-ins for generators: other real images, of which some are replaced by shifted, noisy training images."""
    (x, y), rng = fashion.as_published("train"), np.random.default_rng(0)
    np.savez(half := folder / "half.npz", x=x[:30_000], y=y[:30_000])
    for count in (0, 300, 30_000):
        made, labels = x[30_000:].copy(), np.concatenate([y[:count], y[30_000 + count :]])
        for at in range(count):
            shifted = np.roll(x[at], rng.integers(-2, 3, 2), (0, 1))
            made[at] = (shifted + rng.normal(0, 0.03 * 255, shifted.shape)).clip(0, 255)
        np.savez(path := folder / "copies.npz", x=made, y=labels)
        files = ["--synthetic", path, "--train", half, "--holdout", folder / "t10k.npz"]
        found = audit("synthetic", folder / f"copies-{count}", *files)
        aucs = {name: round(attack["auc"], 3) for name, attack in found["attacks"].items()}
        near = [found["details"]["near_copies"][f"{side}_rows"] for side in ("train", "holdout")]
        print(f"{count} copies: {found['verdict']}, {aucs}, near copies {near}", flush=True)


def main() -> None:
    with workspace() as scratch:
        (folder := Path(sys.argv[1]) if sys.argv[1:] else scratch).mkdir(parents=True, exist_ok=True)
        for part in ("train", "t10k"):
            x, y = fashion.as_published(part)
            np.savez(folder / f"{part}.npz", x=x, y=y)
        generators(folder)
        fingerprints(folder)
        copies(folder)


if __name__ == "__main__":
    main()
