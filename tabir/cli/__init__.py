"""The `tabir` command. Each command imports what it needs when it runs, so that help is instant."""

import typer

from tabir.cli import audits, certs, containers, parties, results, simulations
from tabir.cli.terminal import reporting

app = typer.Typer(
    help="Train one PyTorch model across sites without pooling their records.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (simulations.demo, simulations.simulate, parties.server, parties.client, containers.compose):
    app.command()(command)
for reader in (results.status, results.budget, results.report):
    app.command()(reader)
app.command(hidden=True)(containers.provision)
app.add_typer(audits.app, name="audit")
app.add_typer(certs.app, name="certs")


def main() -> None:
    with reporting():
        app(prog_name="tabir")
