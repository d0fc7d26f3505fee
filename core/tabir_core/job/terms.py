"""The terms of a job: everything that its parties must agree on, key by key, and the digest of it all."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tabir_core.job.code import identify
from tabir_core.job.job import Job
from tabir_core.job.roles import Role
from tabir_core.job.settings import keys_with

Terms = Mapping[str, str]

LONGEST_SHOWN = 200


def terms_of(job: Job, resolved: Mapping[str, Any]) -> dict[str, str]:
    """Returns the job's terms.

    `resolved` holds, by key, what only building the job reveals: plug-ins' defaults and the model's tensors.
    """
    settings = job.settings
    left_out = {*keys_with(Role.PER_PARTY), *settings.unused_keys}
    values = {key: value for key, value in flattened(settings.in_use()) if key not in left_out}
    values |= {key: identify(job, key, values[key]) for key in keys_with(Role.FILE) if key in values}
    values |= {"federation.cohort": settings.cohort, "federation.quorum": settings.quorum}
    if job.schema:
        values |= job.schema.terms()
    values |= resolved
    return {key: _spell(value) for key, value in values.items() if key not in left_out}


def digest_of(terms: Terms) -> str:
    return hashlib.sha256(json.dumps(dict(terms), sort_keys=True).encode()).hexdigest()


def differences(ours: Terms, theirs: Terms, us: str, them: str, most: int = 4) -> str:
    """In words, such as `privacy.epsilon is 3.0 at the coordinator and 8.0 at the site`. Empty if there are none."""
    keys = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    named = [
        f"{key:.80} is {ours.get(key, 'not set'):.200} {us} and {theirs.get(key, 'not set'):.200} {them}"
        for key in keys[:most]
    ]
    return "; ".join(named) + (f"; and {len(keys) - most} more" if len(keys) > most else "")


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and not prefix:
            yield from flattened(value, f"{key}.")
        else:
            yield prefix + key, value


def _spell(value: Any) -> str:
    # A default that is not plain data stands in a code file, whose hash is a term already.
    text = json.dumps(value, sort_keys=True, default=lambda other: type(other).__name__)
    return text if len(text) <= LONGEST_SHOWN else f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"
