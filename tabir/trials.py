"""Runs a job in memory for an audit, and leaves nothing behind."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from tabir.simulation.memory import MemoryTransport
from tabir.simulation.population import Population
from tabir.training import Training
from tabir_audit.subject import Subject
from tabir_core.data.records import Records
from tabir_core.errors import RunError
from tabir_core.job.job import Job
from tabir_core.network.authority import Authority
from tabir_core.summary import MEANINGS
from tabir_core.tensor_files import load_tensors
from tabir_server.coordinator import Coordinator
from tabir_server.run_folder import RunFolder


def run_trial(job: Job, shares: Sequence[Records], *, capture: bool = False, device: str = "cpu") -> Subject:
    training, authority = Training(job.changed(training={"early_stopping": None}), device), Authority.create()
    training.try_out(shares[0], "the audit")
    captured = range(1, job.settings.training.rounds + 1) if capture else ()
    with tempfile.TemporaryDirectory(prefix="tabir-") as scratch:
        folder, population = RunFolder(Path(scratch)), Population(training, shares, authority, Path(scratch, "sites"))
        task, transport = training.coordinator_half(None), MemoryTransport(population)
        coordinator = Coordinator(training.agreement, task, folder, authority.server(["127.0.0.1"]), captured)
        population.enrol(coordinator.roster)
        transport.delivers_result = False
        if not (summary := coordinator.run(transport)).is_final:
            raise RunError(f"A run that the audit needs has failed. {MEANINGS[summary.stop_reason]}")
        training.learner.module.load_state_dict(load_tensors(folder.path / "model.safetensors")[0])
        return Subject(job, training.learner, training.strategy, dict(folder.captures))
