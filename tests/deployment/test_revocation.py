"""Parties heed a revocation while they run."""

from dataclasses import replace

import pytest

from support.commands import tabir, until
from support.federation import AUTHORITY, SERVER, Federation, identity
from support.jobs import MASKED, PRIVATE, blob_sites, blobs, make_job
from support.loopback import Loopback
from support.relay import relaying
from tabir_client import dialling
from tabir_core.errors import InputError, RunError
from tabir_core.network import pem
from tabir_core.network.authority import Authority
from tabir_core.network.identity import Identity
from tabir_core.storage import write_file
from tabir_server import delivery
from tabir_server.roster import Standing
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
        until(lambda: "its certificate has been revoked" in caplog.text and not loopback.sessions.connected())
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


def interrupt(record):
    raise KeyboardInterrupt


def first_round(loopback):
    """Returns the three sites' futures, once a round of theirs is committed."""
    sites = loopback.start_all(PARTITIONS[:3])
    with pytest.raises(KeyboardInterrupt):
        loopback.run(interrupt)
    return sites


@pytest.fixture
def three(tmp_path, monkeypatch):
    """Three sites of which two are a quorum. Any wait for the third would outlast the test."""
    monkeypatch.setattr(delivery, "FAREWELL_SECONDS", 3600)
    federation = {"sites": 3, "quorum": 2, "round_timeout": 3600.0}
    return Loopback(make_job(tmp_path, federation=federation, privacy=PRIVATE, strategy={"name": "scaffold"}), tmp_path)


@pytest.mark.parametrize("replacement", [None, "site-2", "other"])
def test_a_revoked_sites_place_is_free_after_a_restart(tmp_path, three, replacement):
    with three.serving():
        *_, leaving = first_round(three)
        spent = three.coordinator.roster["site-2"].epsilon
        revoke(tmp_path / "revoked.pem", identity("site-2"))
        three.sessions._lines["site-2"].ring()
        assert "has been revoked" in str(leaving.exception(30))
    with three.serving():
        if replacement:
            three.start(three.site(replacement, PARTITIONS[2], own=AUTHORITY.site(replacement)))
            until(lambda: replacement in three.sessions.connected())
            assert "every place" in str(three.start(three.site("fourth", blobs(9))).exception(30))
            # The stolen key, used again, does not unseat the site that has the new one.
            thief = three.site("site-2", PARTITIONS[2], state="stolen")
            assert "has been revoked" in str(three.start(thief).exception(30))
        summary = three.run()

    assert three.rounds()[1].sites == sorted(filter(None, ["site-0", "site-1", replacement]))
    assert summary.privacy.epsilon_by_site["site-2"] >= spent > 0
    assert three.coordinator.roster.total_weight == sum(summary.sites.values())


def test_a_replacement_joins_a_running_coordinator_and_keeps_its_place(tmp_path, three):
    def replace_the_third(record):
        if record.round == 1:
            revoke(tmp_path / "revoked.pem", identity("site-2"))
            three.start(three.site("other", PARTITIONS[3]))
            until(lambda: "other" in three.sessions.connected())

    with three.serving():
        three.start_all(PARTITIONS[:3])
        three.run(replace_the_third)
    assert three.rounds()[1].sites == ["other", "site-0", "site-1"]

    (tmp_path / "revoked.pem").unlink()
    with three.serving():
        assert "every place" in str(three.start(three.site("site-2", PARTITIONS[2], state="again")).exception(30))


def test_a_site_from_a_checkpoint_that_names_no_certificate_loses_its_place_when_it_is_refused(tmp_path, three):
    revoke(tmp_path / "revoked.pem", identity("site-2"))
    with three.serving():
        three.coordinator.roster.enrol("site-2", 130)
        assert three.coordinator.roster["site-2"] == Standing(130)
        three.start(three.site("site-2", PARTITIONS[2])).exception(30)

        assert three.coordinator.roster.free_places == 3
