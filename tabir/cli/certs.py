"""The commands that make identities."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tabir.cli.terminal import out

app = typer.Typer(help="Make the certificates that name the coordinator and the sites.", no_args_is_help=True)

Days = Annotated[int, Option(metavar="N", min=1, max=3650, help="How long a certificate is valid.")]


@app.command()
def issue(
    folder: Annotated[Path, Argument(metavar="DIR")],
    host: Annotated[list[str] | None, Option(metavar="NAME", help="A name or address that sites will dial.")] = None,
    site: Annotated[list[str] | None, Option(metavar="NAME", help="A site's name.")] = None,
    days: Days = 365,
) -> None:
    """Write DIR/authority, DIR/server and DIR/sites/NAME. Run it again to add sites or change the hosts."""
    from tabir import certificates

    written = certificates.issue(folder, host or [], site or [], days)
    for path in written:
        out.print(f"Wrote {path}")
    if written:
        out.print(
            f"Give each party its own folder. Keep {folder / 'authority'} off the coordinator: it can invent sites."
        )
    else:
        out.print(f"{folder} already holds these identities.")
