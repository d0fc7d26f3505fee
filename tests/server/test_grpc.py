import socket

import grpc
import pytest
from torch.testing import assert_close

from support.commands import until
from support.federation import AUTHORITY, SERVER, identity, train
from support.jobs import MASKED, blob_sites, blobs, make_job
from support.loopback import Loopback
from tabir_core.errors import InputError, RunError
from tabir_core.network import channel
from tabir_core.network.authority import Authority
from tabir_core.network.identity import Identity
from tabir_core.network.pem import certificates_pem
from tabir_strategies import STRATEGIES

PARTITIONS = blob_sites(20, 70, 130)
OWN = """
class Signs(tabir.Strategy):
    def correct(self, gradient, weights, local):
        return gradient.map(torch.sign)

def wide():
    return nn.Sequential(nn.Linear(4, 1_310_720, bias=False), nn.AdaptiveAvgPool1d(3))
"""


def over_grpc(job, folder, partitions=PARTITIONS):
    with Loopback(job, folder).serving() as loopback:
        sites = loopback.start_all(partitions)
        summary = loopback.run()
    assert [site.result(30) for site in sites] == [summary] * len(partitions)
    return loopback.model()


@pytest.mark.parametrize("strategy", [*STRATEGIES, "own.py:Signs"])
def test_memory_and_grpc_give_the_same_model(tmp_path, strategy):
    tables = {"model": {"factory": "mlp"}, "training": {"rounds": 3}, "strategy": {"name": strategy}}
    is_robust = strategy in STRATEGIES and STRATEGIES[strategy].is_robust
    job = make_job(tmp_path, OWN, aggregation={} if is_robust else MASKED, **tables)

    assert_close(over_grpc(job, tmp_path / "grpc"), train(job, PARTITIONS, tmp_path).model(), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["plain", "masked"])
def test_a_tensor_of_twenty_mebibytes_passes_a_cap_of_one(tmp_path, method):
    job = make_job(
        tmp_path, OWN, model={"factory": "own.py:wide"}, training={"rounds": 1}, aggregation={"method": method}
    )
    partitions = blob_sites(2, 3, 4)

    assert dict(channel.OPTIONS)["grpc.max_receive_message_length"] == 1 << 20
    assert_close(
        over_grpc(job, tmp_path / "grpc", partitions), train(job, partitions, tmp_path).model(), atol=1e-9, rtol=0
    )


@pytest.fixture
def loopback(tmp_path):
    with Loopback(make_job(tmp_path), tmp_path).serving() as served:
        yield served


def test_sites_may_start_before_the_coordinator(tmp_path, caplog):
    loopback = Loopback(make_job(tmp_path), tmp_path)
    sites = loopback.start_all(PARTITIONS)
    until(lambda: caplog.text.count("Waiting for the coordinator") == 3)
    with loopback.serving():
        loopback.run()

    assert [site.result(30).rounds_completed for site in sites] == [2, 2, 2]


def test_a_site_gives_up_after_its_patience(tmp_path):
    loopback = Loopback(make_job(tmp_path), tmp_path)
    with pytest.raises(RunError, match=r"No coordinator at 127.0.0.1:\d+ for 0.3 s"):
        loopback.start(loopback.site("a", blobs(5)), patience=0.3).result(30)


def test_a_site_with_another_job_is_told_what_differs_and_the_run_goes_on(loopback, tmp_path):
    other = make_job(tmp_path / "other", training={"learning_rate": 0.2})
    with pytest.raises(InputError, match=r"training.learning_rate is 0.1 at the coordinator and 0.2 at the site"):
        loopback.start(loopback.site("odd", blobs(5), other)).result(30)
    loopback.start_all(PARTITIONS)

    assert list(loopback.run().sites) == ["site-0", "site-1", "site-2"]


def test_a_name_that_the_certificate_lacks_is_explained(tmp_path):
    with Loopback(make_job(tmp_path), tmp_path).serving(AUTHORITY.server(["coordinator"])) as loopback:
        site = loopback.start(loopback.site("a", blobs(5)))
        assert "not issued for '127.0.0.1'" in str(site.exception(30))


def test_a_coordinator_from_another_authority_is_not_trusted(loopback):
    site = loopback.start(loopback.site("a", blobs(5), own=Authority.create().site("a")))
    assert "not from this site's authority" in str(site.exception(30))


def test_a_site_cannot_pose_as_the_coordinator(tmp_path):
    key = identity("site-0").key
    posing = Identity(key, (AUTHORITY.sign(key.public_key(), "site", "site-0", ["127.0.0.1"]),), SERVER.authority)
    with Loopback(make_job(tmp_path), tmp_path).serving(posing) as loopback:
        assert "Cannot trust the server" in str(loopback.start(loopback.site("a", blobs(5))).exception(30))


@pytest.mark.parametrize("tls", [False, True])
def test_there_is_no_way_in_without_a_certificate(loopback, tls):
    address, trust = f"127.0.0.1:{loopback.port}", grpc.ssl_channel_credentials(certificates_pem(SERVER.authority))
    hello = loopback.site("a", blobs(5)).hello().SerializeToString()
    with grpc.secure_channel(address, trust) if tls else grpc.insecure_channel(address) as link:
        call = link.unary_stream(f"/{channel.SERVICE}/Attend")(hello, timeout=20)
        assert call.code() is grpc.StatusCode.UNAVAILABLE
    assert not loopback.coordinator.roster.standings()


def test_a_second_coordinator_cannot_share_the_port(loopback, tmp_path):
    second = Loopback(loopback.job, tmp_path / "second")
    second.port = loopback.port
    with pytest.raises(InputError, match="the port is taken"), second.serving():
        pass
    with socket.create_connection(("127.0.0.1", loopback.port)):
        pass


def test_a_failing_site_says_only_that_it_failed(tmp_path, caplog):
    code = """
    class Fussy(tabir.Strategy):
        def correct(self, gradient, weights, local):
            if local.round == 2:
                raise ValueError("a secret about a record")
            return gradient
    """
    job = make_job(
        tmp_path, code, strategy={"name": "own.py:Fussy"}, federation={"sites": 1, "round_timeout": 5, "patience": 0.1}
    )
    with Loopback(job, tmp_path).serving() as loopback:
        (site,) = loopback.start_all([blobs(5)])
        summary = loopback.run()

    assert str(site.exception(30)) == "a secret about a record"
    assert (summary.stop_reason, summary.rounds_completed) == ("quorum", 1)
    assert "site-0 failed; its own log says why" in caplog.text
    assert "secret" not in caplog.text
