"""Seconds a round and the coordinator's peak memory, for a large model with next to no training."""

import argparse

from benchmarks.harness import Deployment, cargo_job, free_address, peer, seconds_a_round, workspace

ROUNDS = 5


def measure(sites: int, millions: int, method: str, rounds: int = ROUNDS) -> tuple[float, float]:
    with workspace() as folder, Deployment(cargo_job(folder, millions * 10**6, sites, rounds, method), sites) as run:
        run.start_clients()
        peak = run.finish()
        seconds = seconds_a_round(folder / "run")
    print(f"Tabir   {sites:2} sites  {method:6}  TLS     {seconds:6.2f} s a round  {peak:6.0f} MB", flush=True)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=25, help="of parameters")
    millions = parser.parse_args().millions
    flower = peer("flower_transport", free_address(), 8, millions, ROUNDS)
    print(f"Flower   8 sites  plain   no TLS  {flower['seconds']:6.2f} s a round  {flower['peak']:6.0f} MB", flush=True)
    seconds, peak = measure(8, millions, "plain")
    print(f"Tabir is {flower['seconds'] / seconds:.1f} times as fast, in {peak / flower['peak']:.0%} of the memory.")
    for method in ("plain", "masked"):
        (_, few), (_, many) = measure(4, millions, method, 3), measure(16, millions, method, 3)
        print(f"With 16 sites, {method} takes {many / few:.2f} times the memory that it takes with 4.")


if __name__ == "__main__":
    main()
