import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.commands import Parties, free_port, processes, tabir, until
from support.jobs import PRIVATE, blob_sites, blobs, save, write_job
from tabir_deployment.monitoring import inspection

# The site stops itself, since a signal from the test could come after the last round.
PAUSING = """
import os, signal

class Pausing(tabir.Strategy):
    def contribute(self, local, result):
        if local.round == 3 and "PAUSES" in os.environ:
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().contribute(local, result)
"""


def status(folder):
    result = tabir("status", folder, "--json")
    return json.loads(result.out)["status"] or {} if result.status == 0 else {}


def metrics(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


def test_an_operator_can_follow_a_run_from_start_to_end(tmp_path, monkeypatch):
    tables = {"strategy": {"name": "own.py:Pausing"}, "training": {"rounds": 4, "local_steps": 5}}
    job = write_job(tmp_path, PAUSING, privacy=PRIVATE, federation={"sites": 2}, **tables)
    run, ports = tmp_path / "run", [free_port(), free_port()]
    with processes() as start:
        parties = Parties(start, job, blob_sites(20, 70))
        site = parties.start("site-0", TABIR_METRICS=str(ports[1]), TABIR_LOG_FORMAT="JSON", TABIR_PUBLIC_ROWS="25")
        until(lambda: status(tmp_path / "site-0"))
        alone = tabir("status", tmp_path / "site-0", "--check")
        assert (alone.status, "site-0 is waiting for the coordinator at 127.0.0.1:" in alone.out) == (1, True)

        test = save(tmp_path / "test.npz", blobs(50))
        server = parties.start("server", TABIR_METRICS=str(ports[0]), TABIR_LOG_FORMAT="json", TABIR_TEST=str(test))
        until(lambda: tabir("status", tmp_path / "site-0", "--check").status == 0)
        waiting = r"\(1 of 2, quorum 2\): site-0\nAbsent: 1 more site to join \(for up to 0:0\d:\d\d\)"
        until(lambda: re.search(waiting, tabir("status", run).out))
        assert tabir("status", run, "--check").status == 0
        listening = {c.laddr.port: c.laddr.ip for c in psutil.Process(server.pid).net_connections() if not c.raddr}
        assert listening[ports[0]] == "127.0.0.1"

        paused = psutil.Process(parties.start("site-1", PAUSES="1").pid)
        until(lambda: paused.status() == psutil.STATUS_STOPPED)
        until(lambda: [status(run)[key] for key in ("rounds_completed", "awaited")] == [2, ["site-1"]])
        until(lambda: status(run)["deadline_seconds"] < 598)
        assert re.search(r"Awaited: site-1 \(for up to 0:09:\d\d\)\nTime left: about \d+ s", tabir("status", run).out)
        seen, last = metrics(ports[0]), parties.rounds()[-1]
        assert (seen["tabir_rounds_completed"], seen["tabir_sites_connected"], seen["tabir_sites_awaited"]) == (
            last["round"],
            2,
            1,
        )
        assert seen["tabir_test_score accuracy"] == last["metrics"]["accuracy"]
        assert seen["tabir_received_bytes_total"] > 2 * last["round"] * 15 * 4
        assert (metrics(ports[1])["tabir_round"], metrics(ports[1])["tabir_connected"]) == (last["round"] + 1, 1)
        with monkeypatch.context() as later:
            later.setattr(inspection, "STALE_SECONDS", 1.5)
            until(lambda: "has not reported for" in tabir("status", tmp_path / "site-1").out)

        parties.running["site-1"].send_signal(signal.SIGCONT)
        parties.finish()

    assert site.returncode == 0
    assert tabir("status", run).out.startswith("Ended after round 4. All rounds were completed.")
    assert tabir("status", run, "--check").status == 1
    lines = {name: [json.loads(line) for line in parties.output(name).splitlines()] for name in ("server", "site-0")}
    assert all(line.keys() >= {"time", "level", "logger", "message"} for own in lines.values() for line in own)
    assert [line["round"] for line in lines["server"] if line.get("event") == "round"] == [1, 2, 3, 4]
    assert lines["site-0"][-1]["stop_reason"] == "completed"
    assert json.loads((run / "summary.json").read_text())["sites"]["site-0"] == 25


def test_the_status_of_a_run_that_was_killed(tmp_path):
    job = write_job(tmp_path, federation={"sites": 1})
    with processes() as start:
        Parties(start, job, blob_sites(5)).start("server")
        until(lambda: status(tmp_path / "run"))
    result = tabir("status", tmp_path / "run", "--check")

    assert (result.status, result.out.startswith("Not running: it stopped after round 0")) == (1, True)


def test_a_folder_that_is_neither_kind(tmp_path):
    assert [tabir("status", tmp_path, *check).status for check in ([], ["--check"])] == [2, 1]
    assert "neither a run folder nor" in tabir("status", tmp_path / "nothing").err


def test_status_is_light_enough_for_a_health_check(tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tabir", "status", tmp_path], capture_output=True, text=True
    )
    assert not {"torch", "pandas", "grpc"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_an_error_is_a_json_line_too(tmp_path):
    result = tabir("simulate", tmp_path / "no.toml", "--data", "x", "--out", tmp_path, "--log-format", "json")
    assert (result.status, json.loads(result.err)["level"]) == (2, "error")


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"TABIR_METRICS": "x"}, "--metrics takes"), ({"TABIR_OUT": os.devnull}, "Cannot write to")],
)
def test_a_bad_variable_is_bad_input(tmp_path, monkeypatch, variables, message):
    parties = Parties(None, write_job(tmp_path), blob_sites(5))
    for name, value in (parties.variables("server") | variables).items():
        monkeypatch.setenv(name, value)
    result = tabir("server")

    assert (result.status, message in result.err) == (2, True)


def test_a_state_folder_that_cannot_be_written(tmp_path, monkeypatch):
    for name, value in Parties(None, write_job(tmp_path), blob_sites(5)).variables("site-0").items():
        monkeypatch.setenv(name, value)
    result = tabir("client", "--state", tmp_path / "job.toml" / "state")

    assert (result.status, "Choose a folder this user may write" in result.err) == (2, True)
