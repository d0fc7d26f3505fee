"""Writes the files that a release stores, for the tests beside this script to open with later code.

Run it once for each release, with that release's code first on the path: `python make.py FOLDER [--training-only]`.
Pack the folder as RELEASE.tar.xz, and never write that again.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np

from tabir.cli import main
from tabir_server.run_folder import RunFolder

ARRAY_JOB = '[model]\nfactory = "linear"\n[training]\nrounds = 4\nlocal_steps = 2\n[federation]\nsites = 3\n'
TABLE_JOB = ARRAY_JOB + '[data]\nschema = "schema.toml"\nlabel = "outcome"\n'
SCHEMA = """\
[columns]
patient = { type = "id" }
age = { type = "integer", min = 0, max = 100 }
outcome = { type = "category", values = ["well", "ill"] }
"""
CODE = """\
from torch import nn


def build(inputs, outputs, width=3):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="none")
"""
FACTS = "data.shape=[4] data.classes=3"
# Each is a job file and its overrides.
JOBS = [
    f"arrays.toml {FACTS}",
    f"arrays.toml {FACTS} data.range=[-9,9] privacy.epsilon=0.5 privacy.delta=1e-8 privacy.clip=2",
    f"arrays.toml {FACTS} privacy.mode=off aggregation.method=plain federation.sites=2",
    f"arrays.toml {FACTS} privacy.mode=shared training.local_steps=1 federation.sites=7 federation.cohort=5",
    f"arrays.toml {FACTS} strategy.name=scaffold training.momentum=0.9",
    f"arrays.toml {FACTS} strategy.name=fedprox strategy.mu=0.3 model.factory=mlp model.args.width=8",
    f"arrays.toml {FACTS} model.factory=own.py:build model.loss=own.py:loss training.optimizer=adam",
    "arrays.toml data.shape=[1,8,8] data.outputs=2 model.factory=cnn strategy.name=fedadam",
    "table.toml",
]
LATER_JOBS = [
    "table.toml privacy.unit=patient training.class_weights=[1.0,3.0] training.schedule=cosine",
    "table.toml data.label=age privacy.error_bound=20 training.precision=bf16",
    f"arrays.toml {FACTS} strategy.name=median aggregation.method=plain",
    "counts.toml statistics.mechanism=laplace",
    "counts.toml task=synthesize privacy.mode=shared synthesis.rounds=5",
]


def tabir(command, interrupted_in=None):
    """Runs a command and returns what it printed. An interrupted round has been paid for, but is not committed."""
    commit, printed = RunFolder.commit, StringIO()

    def interrupting(folder, progress, state):
        if progress.round == interrupted_in:
            raise KeyboardInterrupt
        return commit(folder, progress, state)

    with mock.patch("sys.argv", ["tabir", *command.split()]), mock.patch.object(RunFolder, "commit", interrupting):
        try:
            with redirect_stdout(printed):
                main()
        except SystemExit as stop:
            assert stop.code == (130 if interrupted_in else 0), command
    return printed.getvalue()


def write_inputs():
    rng = np.random.default_rng(0)
    for name, rows in {"train": 220, "test": 40}.items():
        labels = rng.integers(3, size=rows)
        np.savez(name, x=(6 * np.eye(3, 4)[labels] + rng.normal(size=(rows, 4))).astype("f2"), y=labels.astype("i1"))
    for name in ("north", "south", "north-test", "south-test"):
        ages = rng.integers(18, 90, 73)
        rows = [f"{name}-{at},{age},{'ill' if age > 55 else 'well'}\n" for at, age in enumerate(ages)]
        Path(f"{name}.csv").write_text("patient,age,outcome\n" + "".join(rows))
    np.savez_compressed("images", x=np.eye(8, dtype="u1")[None].repeat(40, 0) * 255, y=np.arange(40) % 2)
    counts = 'task = "statistics"\n[data]\nschema = "schema.toml"\n[federation]\nsites = 3\n'
    texts = {"arrays.toml": ARRAY_JOB, "table.toml": TABLE_JOB, "counts.toml": counts, "schema.toml": SCHEMA}
    for name, text in (texts | {"own.py": CODE}).items():
        Path(name).write_text(text)


def write_digests(jobs, build):
    from tabir_core.job.job import Job

    digests = {job: build(Job.load(Path(job.split()[0]), job.split()[1:])).agreement.digest for job in jobs}
    Path("digests.json").write_text(json.dumps(digests, indent=2) + "\n")


def write_runs():
    private = "simulate arrays.toml --data train.npz --test test.npz --workers 1"
    exact = f"{private} --set privacy.mode=off --set strategy.name=scaffold --split dirichlet:1"
    tabir(f"{private} --out finished")
    tabir(f"{private} --split dirichlet:1 --out half-done", interrupted_in=3)
    tabir(f"{private} --set federation.sites=101 --set federation.cohort=3 --out half-done-large", interrupted_in=2)
    tabir(f"{exact} --out half-done-exact", interrupted_in=3)
    tabir(f"{exact} --out unbroken")
    shutil.move("unbroken/model.safetensors", "unbroken.safetensors")
    shutil.rmtree("unbroken")


def write_deployment(held_out):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    Path("pair.toml").write_text(TABLE_JOB.replace("sites = 3", "sites = 2") + '[aggregation]\nmethod = "plain"\n')
    tabir("certs issue certs --host 127.0.0.1 --site north --site south --site west --days 3650")
    tabir("certs revoke certs --site west")
    commands = [f"server pair.toml --listen {address} --identity certs/server --out deployed"]
    for site in ("north", "south"):
        options = f"--identity certs/sites/{site} --data {site}.csv --state {site}"
        commands.append(f"client pair.toml --server {address} {options}" + f" --test {site}-test.csv" * held_out)
    parties = [subprocess.Popen([sys.executable, "-m", "tabir", *command.split()]) for command in commands]
    assert [party.wait() for party in parties] == [0, 0, 0]


def write_generators():
    table = "north.csv --schema schema.toml"
    tabir(f"statistics {table} --unit patient --mechanism laplace --state ledger --out scratch.json")
    tabir(f"synthesize {table} --unit patient --state ledger --max-epsilon 3 --save marginals --out scratch.csv")
    tabir(f"synthesize {table} --state half-ledger --save half-marginals --out scratch.csv", interrupted_in=9)
    tabir("synthesize images.npz --no-privacy --steps 2 --save gan --out scratch.npz")
    tabir("sample marginals --rows 20 --seed 1 --out sample.csv")
    tabir("simulate arrays.toml --data train.npz --set training.rounds=1 --capture --out captured")
    tabir("predict finished test.npz --out predictions.csv")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    write_runs()
    write_deployment(held_out="--training-only" not in sys.argv)
    if "--training-only" not in sys.argv:
        from tabir.tasks.halves import halves_of

        write_digests(JOBS + LATER_JOBS, halves_of)
        write_generators()
    ledgers = sorted(str(path.parent) for path in Path().rglob("ledger.sqlite") if "large" not in str(path))
    budgets = {ledger: json.loads(tabir(f"budget {ledger} --json")) for ledger in ledgers}
    Path("budgets.json").write_text(json.dumps(budgets) + "\n")
    for pattern in ("scratch*", "**/report.html", "**/.lock", "**/__pycache__"):
        for path in Path().glob(pattern):
            with suppress(IsADirectoryError):
                path.unlink()
