"""Runs simulated sites as real client processes, which connect to the coordinator over loopback."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from tabir_core.errors import InputError, RunError
from tabir_core.job.job import Job
from tabir_core.job.keys import DataSettings
from tabir_core.network.authority import Authority
from tabir_core.network.shared_key import SharedKey
from tabir_server.sessions import Sessions
from tabir_simulation.scenario import Scenario, site_name

MOST_PROCESSES = 64
EXIT_SECONDS = 10


class Assignment(BaseModel):
    """The settings that a site's process reads from its standard input."""

    scenario: Scenario
    facts: DataSettings
    index: int
    server: str
    identity: Path
    state: Path


@contextmanager
def site_processes(
    scenario: Scenario, job: Job, authority: Authority, server: str, out: Path, sessions: Sessions
) -> Iterator[None]:
    """Starts a client process for each site, and stops them all when the block ends."""
    sites = job.settings.federation.sites
    if sites > MOST_PROCESSES:
        raise InputError(
            f"--transport grpc starts a process for each site, up to {MOST_PROCESSES}. Use memory for {sites}."
        )
    environment = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // sites))} | dict(os.environ)
    environment["no_proxy"] = "*"
    processes: list[subprocess.Popen[bytes]] = []
    shared_key = SharedKey()

    def watch(name: str, process: subprocess.Popen[bytes]) -> None:
        """Waits for a site's process, and ends the run if it failed, since no operator will restart it."""

        def fail() -> bool:
            raise (InputError if process.returncode == 2 else RunError)(f"{name} failed; its message is above.")

        if process.wait():
            sessions.on_engine_thread(fail)

    with tempfile.TemporaryDirectory(prefix="tabir-") as identities:
        try:
            for index in range(sites):
                name = site_name(index)
                replace(authority.site(name), shared_key=shared_key).save(Path(identities, name))
                assignment = Assignment(
                    scenario=scenario,
                    facts=job.settings.data,
                    index=index,
                    server=server,
                    identity=Path(identities, name),
                    state=out / "sites" / name,
                )
                # In a session of its own, so that Ctrl-C reaches the coordinator alone.
                command = [sys.executable, "-P", "-m", "tabir.cli.simulated_site"]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
                processes.append(process)
                assert process.stdin
                process.stdin.write(assignment.model_dump_json(by_alias=True).encode() + b"\n")
                process.stdin.flush()
                threading.Thread(target=watch, args=(name, process), daemon=True).start()
            yield
        finally:
            for process in processes:
                with suppress(BrokenPipeError):
                    process.stdin and process.stdin.close()
            for process in processes:
                try:
                    process.wait(EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
