"""A whole federation on one machine, with the engine and the site code of a deployment."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tabir.coordinating import OnRound, WatchedRun, coordinating, listening
from tabir.simulation.cluster import ray_workers
from tabir.simulation.cores import local_workers, useful_workers
from tabir.simulation.memory import MemoryTransport
from tabir.simulation.population import Population
from tabir.simulation.processes import site_processes
from tabir.simulation.scenario import Scenario
from tabir.simulation.workers import WorkerTransport
from tabir.training import Training
from tabir_core.data.loading import load_records
from tabir_core.errors import InputError, ProtocolError
from tabir_core.network.authority import Authority
from tabir_core.summary import Summary

LOOPBACK = "127.0.0.1"


def simulate(
    scenario: Scenario,
    test: Path | None,
    out: Path,
    transport: str = "memory",
    workers: int | None = None,
    on_round: OnRound = lambda record: None,
    capture: Collection[int] = (),
) -> Summary:
    if workers and transport == "grpc":
        raise InputError("--transport grpc starts a process for each site, so leave out --workers.")
    job, sources = scenario.load()
    records = load_records(job, test, for_training=False) if test else None
    training, authority = Training(job, scenario.device), Authority.create()
    identity, task = authority.server([LOOPBACK]), training.coordinator_half(records)
    shares = scenario.deal(job, [source.on(training.learner.device) for source in sources])
    if transport == "grpc":
        with (
            coordinating(training, task, identity, out, capture) as coordinator,
            listening(coordinator, f"{LOOPBACK}:0", identity) as (switchboard, port),
            site_processes(scenario, job, authority, f"{LOOPBACK}:{port}", out, switchboard),
        ):
            return WatchedRun(coordinator, switchboard).run(on_round)

    for path, source in zip(scenario.data, sources, strict=True):
        training.try_out(source, path)
    population = Population(training, shares, authority, out / "sites")
    with (
        _hosting(population, transport, workers) as hosted,
        coordinating(training, task, identity, out, capture) as coordinator,
    ):
        try:
            population.enrol(coordinator.roster)
        except ProtocolError as error:
            raise InputError(f"{out}: {error}.") from error
        return WatchedRun(coordinator, hosted).run(on_round)


@contextmanager
def _hosting(population: Population, transport: str, workers: int | None) -> Iterator[MemoryTransport]:
    if transport == "memory" and (workers := workers or useful_workers(population)) == 1:
        yield MemoryTransport(population)
        return
    population.group = 1
    with ray_workers(population, workers) if transport == "ray" else local_workers(population, workers or 1) as started:
        yield WorkerTransport(population, started)
