"""Seconds for a masked round with next to no training: simulated beside Flower's SecAgg+, and over gRPC."""

from benchmarks.harness import Deployment, cargo_job, peer, seconds_a_round, tabir, workspace


def simulated(sites: int, parameters: int) -> float:
    with workspace() as folder:
        job = cargo_job(folder, parameters, sites, 6, "masked")
        tabir("simulate", job, "--data", folder / "data.npz", "--out", folder / "run")
        return seconds_a_round(folder / "run")


def deployed(sites: int, parameters: int, method: str, mode: str = "off") -> float:
    with workspace() as folder:
        job = cargo_job(folder, parameters, sites, 60, method, privacy={"mode": mode})
        with Deployment(job, sites) as run:
            run.start_clients()
            run.finish()
        return seconds_a_round(folder / "run")


def main() -> None:
    flower, ours = peer("flower_masking", 20, 10**6, 4)["seconds"], simulated(20, 10**6)
    print(f"20 sites, 1M parameters: Flower {flower:.2f} s, Tabir {ours:.2f} s, {flower / ours:.1f} times as fast")
    plain, masked = deployed(10, 26_000, "plain"), deployed(10, 26_000, "masked")
    shared = deployed(10, 26_000, "masked", "shared")
    print(f"10 client processes, 26,000 parameters, a whole round: plain {plain:.3f} s, masked {masked:.3f} s")
    print(f"  masked with shared noise, accounting and the ledger: {shared:.3f} s")


if __name__ == "__main__":
    main()
