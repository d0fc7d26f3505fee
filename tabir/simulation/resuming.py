"""Keeps a simulation from being resumed with other records, which would pass old results off as theirs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError

from tabir.simulation.scenario import Sources, site_name
from tabir_core.data.comparing import checksum_of
from tabir_core.data.records import Records, Subset
from tabir_core.errors import InputError
from tabir_core.storage import write_file, writing


class _Given(BaseModel):
    format: Literal[1] = 1
    # By option.
    checksums: dict[str, list[str]] = {}


def hold_to_records(run: Path, given: Mapping[str, Sources | None], *, has_begun: bool) -> None:
    """An option may be added or left out later, but not changed."""
    # With a site's state, and not among the results, since it is as private as the records.
    path = run / "sites" / site_name(0) / "given.json"
    # A site may have stored, and paid for, a contribution to a round that was never committed.
    before = _read(path) if has_begun or any(run.glob("sites/*/updates")) else {}
    now = {option: _checksums(sources) for option, sources in given.items() if sources}
    if changed := [option for option in now if before.get(option, now[option]) != now[option]]:
        raise InputError(
            f"{run} holds a run on other records: {' and '.join(changed)} changed. "
            "Give the same again, or choose another folder."
        )
    if before | now != before:
        with writing(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(path, _Given(checksums=before | now).model_dump_json(), mode=0o600)


def _checksums(sources: Sources) -> list[str]:
    return [(sources.split or "iid").lower().replace(" ", ""), *map(_checksum, sources.sets)]


def _checksum(records: Records) -> str:
    """Where a dataset changes its records as they are drawn, by a generator of its own, only their number is kept."""
    first = Subset(records, torch.arange(min(len(records), 256)))
    return checksum_of(records) if checksum_of(first) == checksum_of(first) else f"{len(records)} records"


def _read(path: Path) -> dict[str, list[str]]:
    try:
        return _Given.model_validate_json(path.read_bytes()).checksums
    except (OSError, ValidationError):
        return {}
