"""`tabir audit fingerprint`: whether images are real or generated, and by which generator, from files alone."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tabir.cli.audits import Out, auditing, conclude


def fingerprint(
    real: Annotated[Path, Option(metavar="FILE", help="Real images, as an .npz file or a folder.")],
    generator: Annotated[list[str], Option(metavar="NAME=FILE", help="A generator's samples. May be repeated.")],
    out: Out,
    images: Annotated[list[Path] | None, Option(metavar="FILE", help="Images to judge, in DIR/answers.csv.")] = None,
) -> None:
    """Learn generators' fingerprints, and tell whether images are real or generated, and by which."""
    from tabir_audit.fingerprint.audit import audit_fingerprint
    from tabir_audit.fingerprint.sources import named_files, read_sources

    sources = read_sources(real, named_files(generator), images or [])
    with auditing(out):
        conclude(audit_fingerprint(sources), out, fail_on_leak=False)
