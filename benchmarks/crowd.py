"""Many sites in one process, each with a connection of its own: `python -m benchmarks.crowd FOLDER ADDRESS NAME...`"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabir_client.connection import Connection
from tabir_client.site import Site
from tabir_core.job.job import Job
from tabir_core.network.identity import Identity
from tabir_core.network.message import Message
from tabir_ingest.loading import load_records
from tabir_tasks.training.builder import Training

_MODULE = threading.Lock()


class Lodger(Site):
    """The sites of a process share one module."""

    def answer(self, request: Message) -> Message:
        with _MODULE:
            return super().answer(request)


def main(folder: Path, address: str, names: list[str]) -> None:
    job = Job.load(folder / "job.toml")
    training, records, connections = Training(job), load_records(job, folder / "data.npz"), []
    for name in names:
        identity = Identity.load(folder / "certs" / "sites" / name, "site")
        site = Lodger(training.agreement, training.site_task(name, records), identity, folder / name)
        connections.append(Connection(site, address, 600, 600))
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(Connection.work, connections))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
