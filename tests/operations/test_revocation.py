"""Parties heed a revocation while they run."""

from dataclasses import replace

import pytest

from support.commands import tabir, until
from support.federation import AUTHORITY, SERVER, Federation, identity
from support.jobs import MASKED, blob_sites, blobs, make_job
from support.loopback import Loopback
from support.relay import relaying
from tabir_client import dialling
from tabir_core.errors import InputError, RunError
from tabir_core.network import pem
from tabir_core.network.authority import Authority
from tabir_core.network.identity import Identity
from tabir_core.storage import write_file
from tabir_server.service import Service

PARTITIONS = blob_sites(20, 70, 130, 200)
NEW_SERVER = AUTHORITY.server(["127.0.0.1"])


def revoke(file, *parties):
    write_file(file, AUTHORITY.revoke([party.chain[0] for party in parties], []).public_bytes(pem.PEM))


@pytest.fixture
def hellos(monkeypatch):
    """Every Hello that reaches a coordinator."""
    heard, attend = [], Service.attend

    async def overheard(self, request, context):
        heard.append(request)
        await attend(self, request, context)

    monkeypatch.setattr(Service, "attend", overheard)
    return heard


@pytest.fixture
def lone(tmp_path):
    """A federation of one site, which heeds the list in `listed.pem`."""
    loopback = Loopback(make_job(tmp_path, federation={"sites": 1}), tmp_path)
    return loopback, loopback.site("a", blobs(9), own=identity("a").heeding(tmp_path / "listed.pem"))


def test_the_command_revokes_the_coordinators_certificate_and_frees_its_place(tmp_path):
    tabir("certs", "issue", tmp_path, "--host", "127.0.0.1", "--site", "a")
    old, site = Identity.load(tmp_path / "server", "server"), Identity.load(tmp_path / "sites/a", "site")
    assert tabir("certs", "revoke", tmp_path).status == 2
    assert tabir("certs", "revoke", tmp_path, "--server").status == 0
    tabir("certs", "issue", tmp_path, "--host", "127.0.0.1")

    assert {serial for _, serial in site.revoked_serials()} == {old.chain[0].serial_number}
    assert Identity.load(tmp_path / "server", "server").key.public_key() != old.key.public_key()
    old.save(tmp_path / "server")
    with pytest.raises(InputError, match="has been revoked"):
        Identity.load(tmp_path / "server", "server")


def test_a_site_tells_a_revoked_coordinator_nothing(tmp_path, lone, hellos):
    loopback, site = lone
    revoke(tmp_path / "listed.pem", SERVER)
    with loopback.serving(), pytest.raises(RunError, match="its certificate has been revoked"):
        loopback.start(site).result(30)
    assert not hellos


def test_a_revoked_coordinator_cannot_step_in_after_another_has_passed_the_check(tmp_path, lone, hellos, monkeypatch):
    loopback, site = lone
    revoke(tmp_path / "listed.pem", SERVER)
    monkeypatch.setattr(dialling, "_server_certificate", lambda address, own: NEW_SERVER.chain[0])
    with loopback.serving(), pytest.raises(InputError, match="Cannot trust the server"):
        loopback.start(site).result(30)
    assert not hellos


def test_the_check_accepts_no_other_authoritys_coordinator(tmp_path, lone):
    loopback, site = lone
    revoke(tmp_path / "listed.pem", identity("b"))
    stranger = replace(Authority.create().server(["127.0.0.1"]), authority=SERVER.authority)
    with loopback.serving(stranger), pytest.raises(InputError, match="not from this site's authority"):
        loopback.start(site).result(30)


@pytest.mark.parametrize("has_list_at_first", [False, True])
def test_a_running_site_leaves_a_revoked_coordinator_and_joins_its_successor(
    tmp_path, lone, hellos, caplog, has_list_at_first
):
    loopback, site = lone
    if has_list_at_first:
        revoke(tmp_path / "listed.pem", identity("b"))
    with loopback.serving():
        working = loopback.start(site)
        until(lambda: "Connected to" in caplog.text)
        revoke(tmp_path / "listed.pem", SERVER)
        until(lambda: "its certificate has been revoked" in caplog.text and not loopback.switchboard.connected())
    assert len(hellos) == 1
    with loopback.serving(NEW_SERVER):
        assert loopback.run() == working.result(30)


def test_the_check_goes_through_the_proxy(tmp_path, lone, monkeypatch):
    loopback, site = lone
    revoke(tmp_path / "listed.pem", identity("b"))
    with loopback.serving(), relaying(loopback.port, proxy="Basic bWU6c2VjcmV0") as proxy:  # me:secret
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.port}")
        assert "The proxy wants a password" in str(loopback.start(site).exception(30))
        monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{proxy.port}")
        working = loopback.start(site)
        assert loopback.run() == working.result(30)


def test_a_running_site_stops_masking_with_a_peer_that_is_revoked(tmp_path):
    job = make_job(tmp_path, federation={"sites": 4}, aggregation=MASKED, training={"rounds": 2})
    federation = Federation(job, PARTITIONS, tmp_path)
    federation.sites["site-0"].identity = identity("site-0").heeding(tmp_path / "listed.pem")
    federation.run(lambda record: revoke(tmp_path / "listed.pem", identity("site-3")))

    assert ["site-0" in record["sites"] for record in federation.rounds()] == [True, False]
