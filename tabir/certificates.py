"""Provisions a federation's identities."""

from collections.abc import Sequence
from pathlib import Path

from tabir_core.errors import InputError
from tabir_core.network.authority import DEFAULT_DAYS, Authority, alternative_names, subject
from tabir_core.network.identity import AUTHORITY, Identity
from tabir_core.storage import locked


def issue(folder: Path, hosts: Sequence[str], sites: Sequence[str], days: int = DEFAULT_DAYS) -> list[Path]:
    """Makes the identities that `folder` lacks, and returns their folders. No key is ever replaced."""
    if not hosts and not sites:
        raise InputError("Name what to issue: --host for the coordinator's address, and --site for each site.")
    if len({site.casefold() for site in sites}) < len(sites):
        raise InputError("Two sites have the same name, or names that differ only in letter case. Give each its own.")
    for site in sites:
        subject(site)
    names = alternative_names(hosts)
    with locked(folder):
        authority, written = _authority(folder), []
        server = folder / "server"
        if hosts and not (server / AUTHORITY).exists():
            authority.server(hosts, days).save(server)
            written.append(server)
        elif hosts:
            old = Identity.load(server, "server")
            if names not in [extension.value for extension in old.chain[0].extensions]:
                renewed = authority.sign(old.key.public_key(), "server", old.name, hosts, days)
                Identity(old.key, (renewed,), old.authority).save(server)
                written.append(server)
        for site in sites:
            if not (folder / "sites" / site / AUTHORITY).exists():
                authority.site(site, days).save(folder / "sites" / site)
                written.append(folder / "sites" / site)
    return written


def _authority(folder: Path) -> Authority:
    if (folder / "authority" / AUTHORITY).exists():
        return Authority.load(folder / "authority")
    if (folder / "server").exists() or (folder / "sites").exists():
        raise InputError(f"{folder} holds identities but not their authority. Put {folder / 'authority'} back first.")
    authority = Authority.create()
    authority.save(folder / "authority")
    return authority
