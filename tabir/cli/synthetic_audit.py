"""`tabir audit synthetic`: what a synthetic table or set of images is worth and what it gives away."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from tabir.cli.audits import FailOnLeak, Out, auditing, conclude
from tabir_core.errors import InputError


def synthetic(
    synthetic: Annotated[Path, Option(metavar="FILE", help="A table, or images as .npz or a folder, from any tool.")],
    train: Annotated[Path, Option(metavar="FILE", help="The real records that it was made from.")],
    holdout: Annotated[Path, Option(metavar="FILE", help="Real records like them, which the generator never saw.")],
    out: Out,
    reference: Annotated[
        Path | None,
        Option(metavar="FILE", help="Other such records, for the attacker. By default part of the holdout."),
    ] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="A column to predict, to measure utility.")] = None,
    schema: Annotated[Path | None, Option(metavar="FILE", help="By default, types are read from --train.")] = None,
    targets: Annotated[int, Option(metavar="N", min=10, help="The most training records to attack.")] = 4000,
    delta: Annotated[float, Option(metavar="D", help="The delta at which epsilon is bounded.")] = 1e-5,
    fail_on_leak: FailOnLeak = False,
) -> None:
    """Measure the fidelity and utility of synthetic rows or images, and tell which real ones they were made from."""
    from tabir_audit.images import holds_images
    from tabir_audit.synthetic.audit import audit_synthetic
    from tabir_audit.synthetic.images.audit import audit_images, read_images
    from tabir_audit.synthetic.reading import read_tables
    from tabir_core.data.schema import Schema
    from tabir_core.job.toml import read_toml, validate

    if not 0 <= delta < 1:
        raise InputError(f"--delta should be at least 0 and below 1, not {delta}.")
    if not any(holds_images(path) for path in (synthetic, train, holdout, reference) if path):
        given = validate(Schema, read_toml(schema), schema) if schema else None
        audit = partial(audit_synthetic, read_tables(synthetic, train, holdout, reference, given, label))
    elif schema or label not in (None, "y"):
        raise InputError("--schema and --label are for tables. Leave them out: images bring their own classes.")
    else:
        audit = partial(audit_images, read_images(synthetic, train, holdout, reference))
    with auditing(out):
        conclude(audit(targets, delta), out, fail_on_leak)
