"""A clock that is behind is named, and is a failure that a service manager tries again."""

from datetime import timedelta

import pytest

from support.commands import tabir
from support.federation import AUTHORITY, SERVER, identity
from support.jobs import blobs, make_job, save, write_job
from support.loopback import Loopback
from tabir_client import diagnosis
from tabir_core.errors import ProtocolError, RunError
from tabir_core.network import authority, pem


@pytest.fixture
def tomorrow(monkeypatch):
    """Calls a function so that the certificates which it makes begin a day from now."""

    def call(make, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(authority, "CLOCK_SKEW", -timedelta(days=1))
            return make(*arguments)

    return call


@pytest.mark.parametrize("early", ["certificate", "authority"])
def test_a_sites_own_identity(tmp_path, tomorrow, early):
    own = tomorrow(AUTHORITY.site, "a") if early == "certificate" else tomorrow(authority.Authority.create).site("a")
    own.save(tmp_path / "own")
    files = ["--identity", tmp_path / "own", "--data", save(tmp_path / "a.npz", blobs(9)), "--state", tmp_path / "s"]
    result = tabir("client", write_job(tmp_path), "--server", "127.0.0.1:1", *files)

    assert (result.status, "this machine's clock says" in result.err) == (1, True)


@pytest.mark.parametrize("has_list", [False, True])
def test_the_coordinators_certificate_by_the_sites_clock(tmp_path, tomorrow, has_list):
    if has_list:
        (tmp_path / "listed.pem").write_bytes(AUTHORITY.revoke(identity("b").chain, []).public_bytes(pem.PEM))
    with Loopback(make_job(tmp_path), tmp_path).serving(tomorrow(AUTHORITY.server, ["127.0.0.1"])) as loopback:
        site = loopback.site("a", blobs(9), own=identity("a").heeding(tmp_path / "listed.pem"))
        with pytest.raises(RunError, match="not yet valid by this machine's clock"):
            loopback.start(site).result(30)


def test_the_sites_certificate_by_the_coordinators_clock(tmp_path, tomorrow, monkeypatch):
    monkeypatch.setattr(diagnosis, "HANG_UP_SECONDS", 0.3)
    monkeypatch.setattr(type(SERVER), "verify_site", lambda self, chain: None)  # as by the site's clock, which is right
    with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
        failure = loopback.start(loopback.site("a", blobs(9), own=tomorrow(AUTHORITY.site, "a"))).exception(30)

    assert isinstance(failure, RunError)
    assert "check the coordinator's clock" in str(failure) and "authority" not in str(failure)


def test_a_masking_peers_certificate(tomorrow):
    with pytest.raises(ProtocolError, match="Check this machine's clock"):
        identity("a").verify_site(tomorrow(AUTHORITY.site, "b").chain_der)
