"""A whole federation on one machine, with the engine and the site code of a deployment."""

from pathlib import Path

from tabir.coordinating import OnRound, WatchedRun, coordinating, listening
from tabir.simulation.memory import MemoryTransport
from tabir.simulation.processes import site_processes
from tabir.simulation.scenario import Scenario
from tabir.training import Training
from tabir_client.site import Site
from tabir_core.data.loading import load_records
from tabir_core.errors import InputError, ProtocolError
from tabir_core.network.authority import Authority
from tabir_core.summary import Summary

LOOPBACK = "127.0.0.1"


def simulate(
    scenario: Scenario, test: Path | None, out: Path, transport: str = "memory", on_round: OnRound = lambda record: None
) -> Summary:
    job, shares = scenario.load()
    records = load_records(job, test, for_training=False) if test else None
    training, authority = Training(job, scenario.device), Authority.create()
    identity = authority.server([LOOPBACK])
    if transport == "grpc":
        with (
            coordinating(training, identity, records, out) as coordinator,
            listening(coordinator, f"{LOOPBACK}:0", identity) as (switchboard, port),
            site_processes(scenario, job, authority, f"{LOOPBACK}:{port}", out, switchboard),
        ):
            return WatchedRun(coordinator, switchboard).run(on_round)

    tasks = {name: training.site_half(name, share) for name, share in shares.items()}
    with coordinating(training, identity, records, out) as coordinator:
        sites = {
            name: Site(training.agreement, task, authority.site(name), out / "sites" / name)
            for name, task in tasks.items()
        }
        for name, site in sites.items():
            try:
                coordinator.roster.admit(name, site.hello())
            except ProtocolError as error:
                raise InputError(f"{out}: {error}.") from error
        return WatchedRun(coordinator, MemoryTransport(sites)).run(on_round)
