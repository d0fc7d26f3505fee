"""The commands that run a federation, or a party to one."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tabir.cli.terminal import conclude, err, showing_rounds, stoppable
from tabir_core.errors import InputError


class Transport(StrEnum):
    memory = "memory"
    grpc = "grpc"


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
Out = Annotated[Path, Option(metavar="RUN", help="The run folder. An unfinished run in it is resumed.")]
Test = Annotated[Path | None, Option(metavar="FILE", help="Records on which the coordinator scores the model.")]
IdentityFolder = Annotated[Path, Option(metavar="DIR", help="This party's folder from `tabir certs`.")]
DeviceChoice = Annotated[Device, Option(case_sensitive=False, help="Where to train.")]


@stoppable
def demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. [default: a new one in runs/]")] = None,
) -> None:
    """Train on handwritten digits with five client processes, privately, over mutual TLS."""
    err.print("Starting a coordinator and five sites on this machine.")
    from tabir.demo import new_folder, write_demo

    out = out or new_folder(Path("runs"))
    files = write_demo(out / "inputs")
    simulate(files.job, files.sites, out, test=files.test, transport=Transport.grpc, device=Device.cpu)


@stoppable
def simulate(
    job: JobFile,
    data: Annotated[list[Path], Option(metavar="FILE", help="One for each site, or a single one to split.")],
    out: Out,
    split: Annotated[str | None, Option(metavar="HOW", help="iid (default), dirichlet:A or labels:K.")] = None,
    test: Test = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Overrides a job key.")] = None,
    transport: Annotated[
        Transport, Option(case_sensitive=False, help="grpc starts a process for each site.")
    ] = Transport.memory,
    device: DeviceChoice = Device.auto,
) -> None:
    """Run a whole federation on this machine."""
    from tabir import simulation
    from tabir.simulation.scenario import Scenario
    from tabir_core.job.job import Job

    scenario = Scenario(job=job, data=data, split=split, overrides=overrides or [], device=device.value)
    with showing_rounds(Job.load(job, scenario.overrides).settings.training.rounds) as show:
        summary = simulation.simulate(scenario, test, out, transport.value, show)
    conclude(summary, out / "report.html")


@stoppable
def server(
    job: JobFile,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where to listen, such as 0.0.0.0:8443.")],
    identity: IdentityFolder,
    out: Out,
    test: Test = None,
) -> None:
    """Coordinate a run."""
    from tabir.deployment import run_server
    from tabir_core.job.job import Job

    loaded = Job.load(job)
    with showing_rounds(loaded.settings.training.rounds) as show:
        summary = run_server(loaded, listen, identity, test, out, show)
    conclude(summary, out / "report.html")


@stoppable
def client(
    job: JobFile,
    server: Annotated[str, Option(metavar="HOST:PORT", help="The coordinator, by a name in its certificate.")],
    identity: IdentityFolder,
    data: Annotated[Path, Option(metavar="FILE", help="This site's records.")],
    state: Annotated[
        Path, Option(metavar="DIR", help="Holds the privacy ledger. Keep one for each data set, for good.")
    ],
    device: DeviceChoice = Device.auto,
    max_epsilon: Annotated[float | None, Option(metavar="E", help="The cap on all jobs together, from now on.")] = None,
    public_rows: Annotated[int | None, Option(metavar="N", min=1, help="The row count to make public.")] = None,
) -> None:
    """Take part in a run as a site."""
    if max_epsilon is not None and not max_epsilon >= 0:
        raise InputError(f"--max-epsilon is a number from 0, or inf; not {max_epsilon}.")
    from tabir.deployment import run_site
    from tabir_core.data.loading import load_records
    from tabir_core.job.job import Job
    from tabir_core.network.identity import Identity

    loaded, own = Job.load(job), Identity.load(identity, "site")
    summary = run_site(loaded, server, own, load_records(loaded, data), state, device.value, max_epsilon, public_rows)
    conclude(summary, state / "model.safetensors")
