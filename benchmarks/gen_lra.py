"""Gen-LRA beside a literal SciPy refit, and on its authors' example.

usage: python -m benchmarks.gen_lra [EXAMPLE]

EXAMPLE is the folder example_data/housing of github.com/joshward96/Synth-MIA.
"""

import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from tabir import gen_lra

ROWS, COLUMNS, K, TURNS = 4000, 8, 200, 4
LOG_DENSITIES = {
    "logpdf": lambda kde, points: kde.logpdf(points),
    "log of pdf": lambda kde, points: np.log(kde(points)),
}


def refit(targets, synthetic, reference, log_density):
    """The density without the target is worked out once, for all synthetic rows."""
    before, scores = log_density(stats.gaussian_kde(reference.T, "silverman"), synthetic.T), []
    for x in targets:
        near = np.square(synthetic - x).sum(1).argpartition(K - 1)[:K]
        after = log_density(stats.gaussian_kde(np.vstack([reference, x]).T, "silverman"), synthetic[near].T)
        scores.append((after - before[near]).sum())
    return np.array(scores)


def timed(work):
    began = time.process_time()
    return work(), time.process_time() - began


def speed(name: str, targets, synthetic, reference) -> None:
    """In each turn Tabir scores all the targets, and SciPy a share of them."""
    seconds, error = Counter(), 0.0
    for share in np.array_split(np.arange(len(targets)), TURNS):
        scores, taken = timed(partial(gen_lra, targets, synthetic, reference, K, floor=0))
        seconds["tabir"] += taken / TURNS
        for way, log_density in LOG_DENSITIES.items():
            expected, taken = timed(partial(refit, targets[share], synthetic, reference, log_density))
            seconds[way] += taken
            if way == "logpdf":  # the other underflows far from the reference rows
                error = max(error, np.abs(scores[share] - expected).max())
    ours = seconds["tabir"]
    ratios = (f"SciPy's {way} {seconds[way]:.0f} s ({seconds[way] / ours:.1f} times)" for way in LOG_DENSITIES)
    print(f"{name}: Tabir {ours:.1f} s, {', '.join(ratios)}; largest difference {error:.0e}")


def example(folder: Path) -> None:
    read = [
        np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1) for name in ("mem", "non_mem", "synth", "ref")
    ]
    members, others, synthetic, reference = ((rows - read[2].mean(0)) / read[2].std(0) for rows in read)
    truth = [1] * len(members) + [0] * len(others)
    for k in (200, 5):
        score = partial(gen_lra, np.vstack([members, others]), synthetic, reference, k)
        print(
            f"k = {k}: AUC {roc_auc_score(truth, score()):.4f}; {roc_auc_score(truth, score(floor=0)):.4f} at floor 0"
        )


def main() -> None:
    if len(sys.argv) > 1:
        example(Path(sys.argv[1]))
    rng, shape = np.random.default_rng(0), (3, ROWS, COLUMNS)
    with threadpool_limits(1), np.errstate(divide="ignore", invalid="ignore"):
        speed("normal rows", *rng.normal(size=shape))
        speed("log-normal rows", *rng.lognormal(size=shape))


if __name__ == "__main__":
    main()
