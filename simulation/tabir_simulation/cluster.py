"""Runs simulated sites on a Ray cluster.

Its nodes need Tabir, and none of the job's files. The sites' state stays in the run folder.
"""

import logging
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tabir_core.errors import InputError, RunError
from tabir_core.storage import read_file, write_file, writing
from tabir_protos.federation_pb2 import Envelope
from tabir_simulation.population import Population
from tabir_simulation.workers import Host, Parcel, Workers

log = logging.getLogger(__name__)

# A site's state folder, by path within it.
Files = dict[str, bytes]


@contextmanager
def ray_workers(population: Population, count: int | None) -> Iterator[Workers]:
    """Starts workers on the cluster that RAY_ADDRESS names, or else on a new one for this run alone."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ.update(private_cluster_environment())
    try:
        import ray
    except ImportError:
        raise InputError('--transport ray needs Ray. Install Tabir with that extra: pip install ".[ray]".') from None
    was_running, on_sigterm = ray.is_initialized(), signal.getsignal(signal.SIGTERM)
    try:
        if not was_running:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot reach the Ray cluster: {error} Check RAY_ADDRESS, or unset it.") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without marking the run as interrupted
    actors = []
    try:
        unit = "GPU" if population.builder.device.type == "cuda" else "CPU"
        room = int(ray.cluster_resources().get(unit, 0))
        count = count or min(room, population.builder.job.settings.cohort)
        if not 0 < count <= room:
            raise InputError(f"Each worker needs a {unit}, and the Ray cluster has {room}. Ask for fewer --workers.")
        kind: Any = ray.remote(num_cpus=1, num_gpus=int(unit == "GPU"), scheduling_strategy="SPREAD")(_RemoteHost)
        packed = ray.put(population.packed())
        actors = [kind.remote(packed) for _ in range(count)]
        nodes = set(ray.get([actor.node.remote() for actor in actors]))
        if fault := next(filter(None, ray.get([actor.try_step.remote() for actor in actors])), None):
            raise fault
        log.info("Sites run on %d Ray workers, on %d node%s.", count, len(nodes), "s" * (len(nodes) > 1))
        yield _RayWorkers(ray, actors, population.folder)
    except ray.exceptions.RayError as error:
        raise RunError(f"A Ray worker was lost. Run the same command again to resume. Ray says: {error}") from error
    finally:
        for actor in actors:
            ray.kill(actor)
        if not was_running:
            ray.shutdown()


def private_cluster_environment() -> dict[str, str]:
    """Returns the environment variables that keep a new Ray cluster on loopback, behind a token.

    Ray reads them as it is imported, and its processes inherit them.
    """
    return {
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray warns that this will become its default
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Even with its statistics off, Ray asks cloud metadata services where it runs. No request passes this proxy.
        "http_proxy": "none://",
        "no_proxy": "127.0.0.1,localhost",
    }


class _RayWorkers(Workers):
    """Sends each request to a Ray actor with the site's state files, and writes back the files that it changed."""

    def __init__(self, ray: Any, actors: list[Any], folder: Path) -> None:
        self._ray, self._actors, self._folder, self.count = ray, actors, folder, len(actors)
        self._running: dict[Any, tuple[int, str, Files]] = {}

    def send(self, worker: int, site: str, request: Parcel) -> None:
        # A site touches its folder only as an attempt opens.
        files = _read(self._folder / site) if Envelope.FromString(request.envelope).HasField("open") else {}
        self._running[self._actors[worker].answer.remote(site, request, files)] = worker, site, files

    def receive(self) -> tuple[int, Parcel | Exception]:
        (done,), _ = self._ray.wait(list(self._running))
        (worker, site, before), (outcome, after) = self._running.pop(done), self._ray.get(done)
        _write(self._folder / site, before, after)  # so the ledger is charged before the answer counts
        return worker, outcome


class _RemoteHost:
    """A Ray actor that answers for a site, with the site's state in a temporary folder."""

    def __init__(self, packed: bytes) -> None:
        torch.set_num_threads(1)
        self._host = Host(packed)

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def try_step(self) -> Exception | None:
        return self._host.try_step()

    def answer(self, site: str, request: Parcel, files: Files) -> tuple[Parcel | Exception, Files]:
        with tempfile.TemporaryDirectory(prefix="tabir-") as folder:
            self._host.population.folder = Path(folder)
            _write(Path(folder, site), {}, files)
            return self._host.answer(site, request), _read(Path(folder, site))


def _read(folder: Path) -> Files:
    return {str(path.relative_to(folder)): read_file(path) for path in folder.rglob("*") if path.is_file()}


def _write(folder: Path, before: Files, after: Files) -> None:
    # Updates sort after the ledger, and must be in place before it is charged for them.
    for name, content in sorted(after.items(), reverse=True):
        if content != before.get(name):
            write_file(folder / name, content, mode=0o600)
    with writing(folder):
        for name in before.keys() - after.keys():
            (folder / name).unlink()
