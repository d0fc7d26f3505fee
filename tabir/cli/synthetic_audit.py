"""`tabir audit synthetic`: what a synthetic table is worth and what it gives away, from files alone."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tabir.cli.audits import Gate, Out, auditing, conclude
from tabir_core.errors import InputError


def synthetic(
    synthetic: Annotated[Path, Option(metavar="FILE", help="The synthetic table, from any tool.")],
    train: Annotated[Path, Option(metavar="FILE", help="The real rows that it was made from.")],
    holdout: Annotated[Path, Option(metavar="FILE", help="Real rows like them, which the generator never saw.")],
    out: Out,
    reference: Annotated[
        Path | None, Option(metavar="FILE", help="Other such rows, for the attacker. By default part of the holdout.")
    ] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="A column to predict, to measure utility.")] = None,
    schema: Annotated[Path | None, Option(metavar="FILE", help="By default, types are read from --train.")] = None,
    targets: Annotated[int, Option(metavar="N", min=10, help="The most training rows to attack.")] = 4000,
    delta: Annotated[float, Option(metavar="D", help="The delta at which epsilon is bounded.")] = 1e-5,
    fail_on_leak: Gate = False,
) -> None:
    """Measure a synthetic table's fidelity and utility, and tell from it which rows it was made from."""
    from tabir_audit.synthetic.audit import audit_synthetic
    from tabir_audit.synthetic.reading import read_tables
    from tabir_core.data.schema import Schema
    from tabir_core.job.toml import read_toml, validate

    if not 0 <= delta < 1:
        raise InputError(f"--delta should be at least 0 and below 1, not {delta}.")
    given = validate(Schema, read_toml(schema), schema) if schema else None
    tables = read_tables(synthetic, train, holdout, reference, given, label)
    with auditing(out):
        conclude(audit_synthetic(tables, targets, delta), out, fail_on_leak)
