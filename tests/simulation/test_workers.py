import gc
import json
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.commands import processes, tabir, until
from support.jobs import MASKED, PRIVATE, blobs, save, write_job
from tabir_simulation import cores

OWN = """
import gc, os
from beside import WIDTH

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 3))

    def forward(self, x):
        return self.layers(x)

class Telling(tabir.Strategy):
    def __init__(self, folder: str, fault: str = ""):
        self.folder, self.fault, self.parent = folder, fault, os.getpid()

    def contribute(self, local, result):
        if local.round == 2:
            open(f"{self.folder}/{os.getpid()}.pid", "w").close()
            if self.fault == "raise":
                raise KeyError("oops")
            if self.fault.isdigit() and os.getpid() != self.parent:
                os.kill(os.getpid(), int(self.fault))
            if self.fault == "collect":
                gc.collect()
            if self.fault == "nan":
                result = tabir.LocalResult(result.weights * float("nan"), 1, {})
        return super().contribute(local, result)
"""


def arguments(folder, out="run", **tables):
    tables = {
        "model": {"factory": "own.py:Net"},
        "federation": {"sites": 6, "cohort": 5},
        "training": {"rounds": 4},
    } | tables
    job, data = write_job(folder, OWN, **tables), save(folder / "data.npz", blobs(300))
    (folder / "beside.py").write_text("WIDTH = 8")
    return ["simulate", job, "--data", data, "--split", "dirichlet:1", "--out", folder / out]


def model_after(folder, out, *options, **tables):
    result = tabir(*arguments(folder, out, **tables), *options)
    assert result.status == 0, result.err
    return load_file(folder / out / "model.safetensors")


def telling(folder, fault=""):
    return {"name": "own.py:Telling", "folder": str(folder), "fault": fault}


@pytest.mark.parametrize(("workers", "method"), [(2, "fork"), (3, "fork"), (2, "spawn")])
def test_the_number_of_workers_does_not_change_the_model(tmp_path, monkeypatch, workers, method):
    monkeypatch.setattr(cores, "START_METHOD", method if sys.platform == "linux" else "spawn")
    tables = {"strategy": {"name": "scaffold"}, "aggregation": MASKED}
    alone = model_after(tmp_path, "alone", "--workers", 1, **tables)

    assert_close(model_after(tmp_path, "several", "--workers", workers, **tables), alone, atol=0, rtol=0)
    assert_close(load_file(tmp_path / "several/sites/site-3/model.safetensors"), alone, atol=0, rtol=0)


def test_a_ledger_counts_every_round_whichever_worker_ran_it(tmp_path):
    model_after(tmp_path, "run", "--workers", 3, privacy={"mode": "shared"}, aggregation=MASKED)
    rounds = [json.loads(line)["sites"] for line in (tmp_path / "run/rounds.jsonl").read_text().splitlines()]

    for site in {site for cohort in rounds for site in cohort}:
        (event,) = json.loads(tabir("budget", tmp_path / "run/sites" / site, "--json").out)["events"]
        assert event["steps"] == sum(site in cohort for cohort in rounds)


@pytest.mark.parametrize(("options", "rounds", "expected"), [(["--workers", 1], 20, 0), ([], 20, 3), ([], 2, 0)])
def test_every_core_is_used_if_that_pays_and_one_worker_means_this_process(
    tmp_path, monkeypatch, options, rounds, expected
):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setitem(cores.LEAST_WORK, "spawn", 50)
    model_after(tmp_path, "run", *options, "--device", "cpu", strategy=telling(tmp_path), training={"rounds": rounds})

    assert len({int(path.stem) for path in tmp_path.glob("*.pid")} - {os.getpid()}) == expected


def test_what_goes_wrong_in_a_worker_reaches_the_user(tmp_path):
    def run(fault):
        return tabir(*arguments(tmp_path, fault, strategy=telling(tmp_path, fault)), "--workers", 2)

    assert "declines: strategy/delta/layers.0.weight is not finite" in run("nan").err
    killed, crashed = run(f"{signal.SIGKILL:d}"), run(f"{signal.SIGUSR1:d}")
    assert (killed.status, "A worker was killed, perhaps for lack of memory" in killed.err) == (1, True)
    assert (crashed.status, "A worker crashed (User defined signal 1" in crashed.err) == (1, True)
    with pytest.raises(RuntimeError, match=r"(?s)With --workers 1 a debugger.*own.py.*KeyError: 'oops'"):
        run("raise")


def test_a_worker_leaves_alone_the_garbage_that_it_was_forked_with(tmp_path):
    class Server:
        """Like a stopped one of gRPC's: a cycle, whose end joins a thread that a fork does not have."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / f"{os.getpid()}.ended").touch()

    gc.disable()
    try:
        Server()
        model_after(tmp_path, "run", "--workers", 2, strategy=telling(tmp_path, "collect"))
    finally:
        gc.enable()
    gc.collect()

    assert [int(path.stem) for path in tmp_path.glob("*.ended")] == [os.getpid()]


def test_workers_leave_with_a_simulation_that_is_killed(tmp_path):
    with processes() as start:
        simulation = start(*arguments(tmp_path, training={"rounds": 10**6}), "--workers", 2)
        until(lambda: list(tmp_path.glob("run/checkpoints/round-*[1-9].safetensors")))
        workers = psutil.Process(simulation.pid).children()
        simulation.kill()

    assert len(workers) >= 2
    until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), 20)


ON_TWO_NODES = """
import os, sys
from tabir.cli import main
from tabir_simulation.cluster import private_cluster_environment

os.environ.update(private_cluster_environment())
from ray.cluster_utils import Cluster

local = {"num_cpus": 1, "object_store_memory": 80 << 20}
cluster = Cluster(initialize_head=True, head_node_args=local | {"include_dashboard": False})
cluster.add_node(**local)
os.environ["RAY_ADDRESS"] = cluster.address
try:
    main()
finally:
    cluster.shutdown()
"""


def with_ray(program, *options):
    pytest.importorskip("ray")
    done = subprocess.run(
        [sys.executable, *program, *map(str, options), "--transport", "ray"],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_an_existing_ray_cluster_of_two_nodes_gives_the_same_model(tmp_path):
    tables = {"strategy": {"name": "scaffold"}, "aggregation": MASKED}
    assert "2 Ray workers, on 2 nodes" in with_ray(["-c", ON_TWO_NODES], *arguments(tmp_path, "ray", **tables))

    assert_close(load_file(tmp_path / "ray/model.safetensors"), model_after(tmp_path, "here", **tables), atol=0, rtol=0)


def test_ray_starts_a_cluster_if_there_is_none_and_the_ledgers_come_home(tmp_path):
    tables = {"privacy": PRIVATE, "federation": {"sites": 3}, "training": {"rounds": 3, "local_steps": 2}}
    with_ray(["-m", "tabir"], *arguments(tmp_path, **tables), "--workers", 1)

    assert json.loads(tabir("budget", tmp_path / "run/sites/site-1", "--json").out)["events"][0]["steps"] == 6


def test_sigterm_stops_a_run_on_ray_as_it_does_any_other(tmp_path):
    pytest.importorskip("ray")
    with processes() as start:
        simulation = start(*arguments(tmp_path, training={"rounds": 10**6}), "--transport", "ray", "--workers", 1)
        until(lambda: list(tmp_path.glob("run/checkpoints/round-*[1-9].safetensors")))
        simulation.terminate()
        assert simulation.wait(120) == 143

    assert json.loads((tmp_path / "run/summary.json").read_text())["stop_reason"] == "interrupted"


@pytest.mark.parametrize(
    ("call", "error", "status", "message"),
    [("init", "AuthenticationError", 2, "Check RAY_ADDRESS"), ("get", "OutOfMemoryError", 1, "again to resume")],
)
def test_rays_own_errors_become_messages(tmp_path, monkeypatch, call, error, status, message):
    exceptions = pytest.importorskip("ray.exceptions")
    ray = Mock(exceptions=exceptions, is_initialized=lambda: False, cluster_resources=lambda: {"CPU": 1})
    getattr(ray, call).side_effect = getattr(exceptions, error)("as Ray puts it")
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    ended = tabir(*arguments(tmp_path), "--transport", "ray")

    assert (ended.status, message in ended.err) == (status, True)
