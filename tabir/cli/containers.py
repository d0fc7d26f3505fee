"""The commands that set a federation up in containers."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tabir.cli.logs import out as console
from tabir.cli.options import JobFile, Overrides, SiteData, Split, Test


def compose(
    job: JobFile,
    data: SiteData,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the compose file and a copy of the job.")],
    split: Split = None,
    test: Test = None,
    overrides: Overrides = None,
) -> None:
    """Write a Docker Compose project that runs a job, with a container for each party."""
    from tabir_simulation.compose.project import write_project
    from tabir_simulation.scenario import Scenario

    file = write_project(Scenario(job=job, data=data, split=split, overrides=overrides or []), test, out)
    console.print(f"Wrote {file}. Run `docker compose up` in that folder; the results go to {out / 'run'}.")


def provision(
    parties: Path,
    host: Annotated[str, Option()],
    hand_over: Annotated[Path, Option()],
    to: Annotated[str, Option()],
    demo: bool = False,
) -> None:
    """The first service of a compose project: fills each party's volume."""
    from tabir_simulation.compose import provision

    provision.provision(parties, host, demo)
    provision.hand_over(parties, hand_over, to)
