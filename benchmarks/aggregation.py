"""Seconds and bytes a round under each aggregation method, with next to no training and all parties in one process."""

from benchmarks.harness import cargo_job, rounds, seconds_a_round, tabir, workspace

SITES, ROUNDS = 10, 4


def measure(parameters: int, method: str) -> str:
    with workspace() as folder:
        job = cargo_job(folder, parameters, SITES, ROUNDS, method)
        tabir("simulate", job, "--data", folder / "data.npz", "--workers", 1, "--out", folder / "run")
        seconds, last = seconds_a_round(folder / "run"), rounds(folder / "run")[-1]
    return f"{seconds:.2f} | {last['bytes_received'] / 1e6:,.1f} | {last['bytes_sent'] / 1e6:,.1f}"


def main() -> None:
    print(
        f"{SITES} sites\n| parameters | method | seconds | MB from the sites | MB to the sites |\n|---|---|---|---|---|"
    )
    for parameters in (26_000, 1_000_000):
        for method in ("plain", "masked", "ckks"):
            print(f"| {parameters:,} | `{method}` | {measure(parameters, method)} |", flush=True)


if __name__ == "__main__":
    main()
