"""The coordinator's memory, descriptors and threads: over 1,000 rounds, with 500 sites, and with a model over 2 GB."""

import sys
import time
from typing import NamedTuple

import psutil

from benchmarks.harness import Deployment, cargo_job, rounds, seconds_a_round, workspace


class Reading(NamedTuple):
    megabytes: int
    descriptors: int
    threads: int


def after_round(run: Deployment, number: int) -> Reading:
    log, server = run.folder / "run" / "rounds.jsonl", psutil.Process(run.server.pid)
    while not log.exists() or log.read_bytes().count(b"\n") < number:
        if server.status() == psutil.STATUS_ZOMBIE:
            run.finish()
        time.sleep(0.1)
    return Reading(server.memory_info().rss // 10**6, server.num_fds(), server.num_threads())


def long_run() -> None:
    with workspace() as folder, Deployment(cargo_job(folder, 100_000, 4, 1020, "masked"), 4) as run:
        run.start_clients()
        early, late = after_round(run, 100), after_round(run, 1000)
        run.finish()
    print(f"Round 100: {early}\nRound 1,000: {late}, {late.megabytes / early.megabytes:.2f} times the memory")


def crowd(sites: int, processes: int) -> None:
    with workspace() as folder, Deployment(cargo_job(folder, 26_000, sites, 12, "plain"), sites) as run:
        for first in range(processes):
            run.start(sys.executable, "-m", "benchmarks.crowd", folder, run.address, *run.names[first::processes])
        reading = after_round(run, 3)
        run.finish()
        fewest, seconds = (
            min(len(record["sites"]) for record in rounds(folder / "run")),
            seconds_a_round(folder / "run"),
        )
    print(f"{sites} sites, at least {fewest} in each sum: {reading}, {seconds:.2f} s a round")


def large_model() -> None:
    with workspace() as folder, Deployment(cargo_job(folder, 550 * 10**6, 1, 1, "plain"), 1) as run:
        run.start_clients()
        peak = run.finish()
        size, (record,) = (folder / "site-0" / "model.safetensors").stat().st_size, rounds(folder / "run")
    print(f"{size / 1e9:.1f} GB model: {record['seconds']:.0f} s a round, peak x{peak * 1e6 / size:.1f} times its size")


if __name__ == "__main__":
    long_run()
    crowd(5, 1)
    crowd(500, 4)
    large_model()
