"""A coordinator and its sites over real gRPC on loopback, as threads of this process."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager

from safetensors.torch import load_file

from support.commands import free_port
from support.federation import SERVER, identity
from tabir_client.connection import Connection
from tabir_client.site import Site
from tabir_deployment.coordinator import listening
from tabir_server.coordinator import Coordinator
from tabir_server.events import on_each_round
from tabir_server.run_folder import RunFolder
from tabir_tasks.training.builder import Training

# Sites in one process share torch's global generator.
TRAINING = threading.Lock()


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Loopback:
    def __init__(self, job, folder):
        self.job, self.folder, self.port = job, folder, free_port()

    @contextmanager
    def serving(self, own=SERVER):
        with TRAINING:
            training = Training(self.job)
        self.coordinator = Coordinator(
            training.agreement, training.coordinator_task(None), RunFolder(self.folder / "run"), own
        )
        with listening(self.coordinator, f"127.0.0.1:{self.port}", own, self.folder / "revoked.pem") as (
            self.sessions,
            _,
        ):
            yield self

    def run(self, on_round=lambda record: None):
        return self.coordinator.run(self.sessions, on_each_round(on_round))

    def site(self, name, records, job=None, own=None, state=None):
        with TRAINING:
            training = Training(job or self.job)
            training.try_out(records, name)
            task = training.site_task(name, records)
        contribute = task.contribute

        def one_at_a_time(*arguments):
            with TRAINING:
                return contribute(*arguments)

        task.contribute = one_at_a_time
        return Site(training.agreement, task, own or identity(name), self.folder / (state or name))

    def start(self, site, port=None, host="127.0.0.1", patience=60):
        return in_thread(Connection(site, f"{host}:{port or self.port}", patience, patience).work)

    def start_all(self, partitions, **options):
        return [
            self.start(self.site(f"site-{index}", partition), **options) for index, partition in enumerate(partitions)
        ]

    def model(self):
        return load_file(self.folder / "run" / "model.safetensors")

    def rounds(self):
        return RunFolder(self.folder / "run").records()
