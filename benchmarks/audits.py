"""How well the attacks do on Fashion-MNIST, with default settings, and how long they take.

Given an .npz file of colour images and a hospital's file of the heart disease data, it inverts those instead.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import fashion
from benchmarks.harness import tabir, workspace, write_job

TRIALS = 4
OPEN = {"federation": {"sites": 1}, "privacy": {"mode": "off"}, "aggregation": {"method": "plain"}}


def save(path: Path, start: int, count: int) -> Path:
    x, y = fashion.images()[start : start + count]
    np.savez(path, x=x.numpy(), y=y.numpy())
    return path


def audit(kind: str, run: Path, *options: object) -> tuple[dict[str, Any], float]:
    began = time.monotonic()
    tabir("audit", kind, run, *options, "--out", run / "audit")
    return json.loads((run / "audit/audit.json").read_text()), time.monotonic() - began


def inversion(count: int, start: int, mode: str) -> tuple[float, float, float, float]:
    """The PSNR and SSIM of the attacker's own choice, the baseline's PSNR, and seconds."""
    with workspace() as folder:
        tables = {"model": {"factory": f"{fashion.EXAMPLE}/model.py:build"}, "data": {"classes": 10}}
        job = write_job(folder, **OPEN | tables | {"training": {"rounds": 1, "seed": start}, "privacy": {"mode": mode}})
        data = save(folder / "truth.npz", start, count)
        tabir("simulate", job, "--data", data, "--capture", "--out", folder / "run")
        found, seconds = audit("inversion", folder / "run", "--truth", data, "--job", job)
        chosen = found["attacks"][found["details"]["chosen"]]
        return chosen["psnr"], chosen["ssim"], found["baseline"]["psnr"], seconds


def membership() -> None:
    with workspace() as folder:
        training = {"rounds": 1, "local_epochs": 60, "learning_rate": 0.05}
        job = write_job(folder, **OPEN, model={"factory": "mlp"}, training=training)
        members, others, more = (save(folder / f"{at}.npz", 1000 * at, 1000) for at in range(3))
        tabir("simulate", job, "--data", members, "--out", folder / "run")
        against = ["--non-members", others, "--population", save(folder / "population.npz", 3000, 4000)]
        for name, candidates in (("members", members), ("other non-members", more)):
            found, seconds = audit("membership", folder / "run", "--members", candidates, *against)
            each = (f"{n} {a['auc']:.3f} ({a['tpr_at_fpr']['0.01']:.1%})" for n, a in found["attacks"].items())
            print(f"{name}, AUC (TPR at 1%): {', '.join(each)}; {found['verdict']}, {seconds:.0f} s")


def others(images: Path, hospital: Path) -> None:
    """Four colour images through the built-in CNN, and eight patients through the built-in MLP."""
    with workspace() as folder, np.load(images) as arrays:
        np.savez(folder / "images.npz", x=arrays["x"][:4], y=arrays["y"][:4])
        (folder / "rows.csv").write_text("\n".join(hospital.read_text().splitlines()[:8]))
        table = {"schema": str(fashion.EXAMPLE.with_name("hospitals") / "schema.toml"), "label": "disease"}
        for name, model, data in (("images.npz", "cnn", {"classes": 10}), ("rows.csv", "mlp", table)):
            job = write_job(folder, **OPEN, model={"factory": model}, data=data, training={"rounds": 1})
            tabir("simulate", job, "--data", folder / name, "--capture", "--out", folder / model)
            found, seconds = audit("inversion", folder / model, "--truth", folder / name)
            print(
                f"{name}: {found['attacks'][found['details']['chosen']]}, baseline {found['baseline']}, {seconds:.0f} s"
            )


def main() -> None:
    if len(sys.argv) > 1:
        others(*map(Path, sys.argv[1:]))
        return
    for count, mode in ((1, "off"), (8, "off"), (1, "local"), (8, "local")):
        psnr, ssim, baseline, seconds = zip(*(inversion(count, 8 * at, mode) for at in range(TRIALS)), strict=True)
        print(
            f"{count} images, DP {mode}: {statistics.mean(psnr):.1f} dB ({min(psnr):.1f} to {max(psnr):.1f}), SSIM "
            f"{statistics.mean(ssim):.2f}, baseline {statistics.mean(baseline):.1f} dB, at most {max(seconds):.0f} s"
        )
    membership()


if __name__ == "__main__":
    main()
