import json
import subprocess
import sys

from safetensors.torch import load_file
from torch.testing import assert_close

from support.commands import TABIR, free_port, processes, repeated, tabir
from support.jobs import PRIVATE, blobs, save, write_job


def test_the_demo(tmp_path):
    done = subprocess.run([*TABIR, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "runs/demo/summary.json").read_text())

    assert summary["metrics"]["accuracy"] >= 0.8
    assert 2.9 < summary["privacy"]["epsilon"] <= 3
    assert (summary["aggregation"], len(summary["sites"])) == ("masked", 5)
    assert "See runs/demo/report.html" in done.stdout
    attacks = json.loads((tmp_path / "runs/demo/audit/audit.json").read_text())["attacks"]
    assert (attacks["undefended"]["rebuilt"], attacks["both"]["rebuilt"]) == (5, 0)


def test_a_server_and_a_client_as_an_operator_starts_them(tmp_path):
    names, address = ["<b>north", "south"], f"localhost:{free_port()}"
    job = write_job(tmp_path, federation={"sites": 2}, privacy=PRIVATE)
    tabir("certs", "issue", tmp_path / "certs", "--host", "localhost", *repeated("--site", names))
    with processes() as start:
        parties = [
            start("server", job, "--listen", address, "--identity", "certs/server", "--out", "run", cwd=tmp_path)
        ]
        for name in names:
            data = save(tmp_path / f"{name}.npz", blobs(123))
            options = ["--identity", f"certs/sites/{name}", "--data", data, "--state", name, "--public-rows", 125]
            parties.append(start("client", job, "--server", address, *options, cwd=tmp_path))
        for party in parties:
            output, _ = party.communicate()
            assert party.returncode == 0, output
            assert "Traceback" not in output

    assert json.loads((tmp_path / "run/summary.json").read_text())["sites"] == dict.fromkeys(names, 125)
    assert_close(load_file(tmp_path / "south/model.safetensors"), load_file(tmp_path / "run/model.safetensors"))
    assert "<td>&lt;b&gt;north</td>" in (tmp_path / "run/report.html").read_text()


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "tabir", "--help"], capture_output=True, text=True)

    assert "simulate" in done.stdout
    assert not {"torch", "pandas", "grpc"} & {line.split()[-1] for line in done.stderr.splitlines()}
