"""Real processes and real signals."""

import json
import random
import signal
import time

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.commands import Parties, processes, tabir, until
from support.federation import Federation
from support.jobs import MASKED, PRIVATE, blob_sites, write_job
from tabir_client.statement import statement
from tabir_core.job.job import Job

PARTITIONS = blob_sites(20, 70, 130)
# It forks, which is safe only because a site reads its records before it dials.
LOADER = """
import numpy as np
def load(path):
    arrays = np.load(path)
    rows = torch.utils.data.TensorDataset(torch.tensor(arrays["x"]), torch.tensor(arrays["y"]))
    return list(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2))
"""
# However late the test is with a kill, the run cannot end before it.
PACED = """
import pathlib, time
from tabir_strategies import Scaffold

class Paced(Scaffold):
    def apply(self, weights, state, aggregate):
        while aggregate.round > 10 * len(list(pathlib.Path(__file__).parent.glob("killed-*"))) + 10:
            time.sleep(0.01)
        return super().apply(weights, state, aggregate)
"""
FORTY_ROUNDS = {"strategy": {"name": "own.py:Paced"}, "training": {"rounds": 40, "local_steps": 9}}


def kill_and_restart(parties, victims):
    """Each while rounds are going by, so at no step in particular."""
    rng = random.Random(0)
    for kills, victim in enumerate(victims):
        until(lambda: len(parties.rounds()) > 10 * kills)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        assert parties.running[victim].poll() is None
        parties.running[victim].kill()
        parties.running[victim].wait()
        (parties.folder / f"killed-{kills}").touch()
        parties.start(victim)


def test_sigkill_changes_nothing_in_the_model(tmp_path):
    job = write_job(tmp_path, LOADER + PACED, data={"loader": "own.py:load"}, aggregation=MASKED, **FORTY_ROUNDS)
    with processes() as start:
        parties = Parties(start, job, PARTITIONS).start_all()
        kill_and_restart(parties, ["server", "site-1", "server"])
        parties.finish()
    unbroken = Federation(Job.load(job), PARTITIONS, tmp_path / "unbroken")
    unbroken.run()

    assert [record["round"] for record in parties.rounds()] == list(range(1, 41))
    assert_close(load_file(tmp_path / "run/model.safetensors"), unbroken.model(), atol=0, rtol=0)


def test_sigkill_costs_no_budget_and_hides_none(tmp_path):
    job = write_job(tmp_path, PACED, privacy=PRIVATE, federation={"sites": 1}, **FORTY_ROUNDS)
    with processes() as start:
        parties = Parties(start, job, PARTITIONS[:1]).start_all()
        kill_and_restart(parties, ["site-0", "server", "site-0"])
        parties.finish()
    spent = statement(tmp_path / "site-0")

    assert (len(parties.rounds()), spent.events[0].steps) == (40, 40 * 9)
    assert 2.9 < spent.epsilon == json.loads((tmp_path / "run/summary.json").read_text())["privacy"]["epsilon"] <= 3


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_stop_leaves_whole_results_and_one_line(tmp_path, number, status):
    job = write_job(tmp_path, federation={"sites": 1}, training={"rounds": 10**6})
    with processes() as start:
        parties = Parties(start, job, PARTITIONS[:1]).start_all()
        until(parties.rounds)
        for name, process in reversed(parties.running.items()):
            process.send_signal(number)
            assert process.wait(120) == status
            assert parties.output(name).endswith(
                "Stopped. Run the same command again to resume from whatever it had saved.\n"
            )
            assert "Traceback" not in parties.output(name)

    assert "The run was interrupted" in tabir("status", tmp_path / "run").out
    assert load_file(tmp_path / "run/model.safetensors")
    assert not [*tmp_path.rglob(".tabir-partial-*"), *tmp_path.rglob("status.json")]
