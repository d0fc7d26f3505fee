"""Seconds for a simulated round: 50 of 1,000 sites, each with 60 images, train an MLP for three steps."""

import argparse
import statistics

import numpy as np

from benchmarks import fashion
from benchmarks.harness import MODELS, peer, seconds_a_round, tabir, workspace, write_job

OPEN = {"privacy": {"mode": "off"}, "aggregation": {"method": "plain"}}
TRAINING = {"rounds": fashion.ROUNDS, "batch_size": fashion.BATCH, "learning_rate": fashion.RATE}


def cross_device(*options: str) -> float:
    with workspace() as folder:
        sizes, model = {"sites": fashion.SITES, "cohort": fashion.COHORT}, {"factory": f"{MODELS}:mlp"}
        job = write_job(folder, model=model, data=fashion.DATA, training=TRAINING, federation=sizes, **OPEN)
        tabir("simulate", job, "--data", fashion.TRAIN, "--out", folder / "run", *options)
        return seconds_a_round(folder / "run")


def population(sites: int, private: bool) -> tuple[float, float]:
    """With ten records at each site."""
    with workspace() as folder:
        rng, sizes = np.random.default_rng(0), {"sites": sites, "cohort": fashion.COHORT}
        np.savez(folder / "data.npz", x=rng.random((10 * sites, 8), np.float32), y=rng.integers(2, size=10 * sites))
        job = write_job(
            folder, model={"factory": "mlp"}, training=TRAINING, federation=sizes, **{} if private else OPEN
        )
        peak = tabir("simulate", job, "--data", folder / "data.npz", "--out", folder / "run")
        return seconds_a_round(folder / "run"), peak


def beside_peers(pfl: str | None) -> None:
    """In turns, since a run is short enough for a change in the machine's speed to show."""
    runs = {"Tabir": cross_device, "loop": lambda: peer("simulation", "loop")["seconds"]}
    if pfl:
        runs["pfl"] = lambda: peer("simulation", "pfl", python=pfl)["seconds"]
    turns = [{name: run() for name, run in runs.items()} for _ in range(3)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in runs}
    for name, taken in (seconds | {"Flower": peer("simulation", "flower")["seconds"]}).items():
        print(f"{name:7} {taken:.3f} s, {taken / seconds['Tabir']:.2f} times Tabir's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl", metavar="PYTHON", help="of an environment with pfl, which pins old libraries")
    beside_peers(parser.parse_args().pfl)
    print(f"In one process, without workers: {cross_device('--workers', '1'):.3f} s", flush=True)
    for private in (False, True):
        (few, _), (many, peak) = population(10_000, private), population(100_000, private)
        kind = "private and masked" if private else "plain"
        print(f"100,000 sites, {kind}: {many:.3f} s, {many / few:.2f} times that of 10,000; peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
