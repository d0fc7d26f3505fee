import random
import time
from concurrent.futures import wait

import psutil
import pytest
from torch.testing import assert_close

from support.commands import until
from support.federation import identity, train
from support.jobs import MASKED, blob_sites, blobs, make_job
from support.loopback import Loopback
from support.relay import relaying
from tabir_client import dialling
from tabir_client.connection import Connection
from tabir_client.diagnosis import Diagnosis
from tabir_core.errors import InputError, RunError
from tabir_core.network import channel
from tabir_server import limits

PARTITIONS = blob_sites(20, 70, 130)
LARGE = {"factory": "mlp", "args": {"width": 1000}}


def slowed(site, seconds):
    """`seconds(round)` is how long it takes over each broadcast."""
    answer = site.answer

    def slowly(request):
        time.sleep(seconds(request.envelope.open.round) if request.envelope.HasField("open") else 0)
        return answer(request)

    site.answer = slowly
    return site


def assert_whole(loopback, job, folder):
    assert [(record.attempts, len(record.sites)) for record in loopback.rounds()] == [
        (1, 3)
    ] * job.settings.training.rounds
    assert_close(loopback.model(), train(job, PARTITIONS, folder / "reference").model(), atol=1e-7, rtol=0)


def test_work_outlives_a_link_that_is_dropped_when_idle(tmp_path):
    job = make_job(tmp_path, aggregation=MASKED, training={"rounds": 1})
    with Loopback(job, tmp_path).serving() as loopback, relaying(loopback.port, idle=0.5) as relay:
        for index, partition in enumerate(PARTITIONS):
            loopback.start(slowed(loopback.site(f"site-{index}", partition), lambda _: 1.5), relay.port)
        loopback.run()

    assert relay.cuts >= 6
    assert_whole(loopback, job, tmp_path)


@pytest.mark.parametrize("method", ["plain", "masked"])
def test_an_upload_that_is_cut_midway_is_sent_again_and_counts_once(tmp_path, method):
    job = make_job(tmp_path, model=LARGE, aggregation={"method": method})
    with Loopback(job, tmp_path).serving() as loopback, relaying(loopback.port, cut_after=2_500_000) as relay:
        loopback.start_all(PARTITIONS, port=relay.port)
        loopback.run()

    assert relay.cut_after is None
    assert_whole(loopback, job, tmp_path)


def test_an_upload_whose_acknowledgement_is_lost_counts_once(tmp_path, caplog):
    job = make_job(tmp_path, training={"rounds": 1})
    with Loopback(job, tmp_path).serving() as loopback, relaying(loopback.port) as relay:

        def deafen(_):
            relay.deaf = True
            return 0

        def until_it_has_tried_again(_):
            until(lambda: "site-0" not in loopback.sessions.exchange.awaited)
            relay.cut_all()
            relay.deaf = False
            until(lambda: "An answer from site-0 does not count" in caplog.text)
            return 0

        loopback.start(slowed(loopback.site("site-0", PARTITIONS[0]), deafen), relay.port)
        loopback.start(slowed(loopback.site("site-1", PARTITIONS[1]), until_it_has_tried_again))
        loopback.start(loopback.site("site-2", PARTITIONS[2]))
        loopback.run()

    assert_whole(loopback, job, tmp_path)


def test_a_site_never_pings_more_often_than_the_coordinator_allows():
    options = dict(channel.OPTIONS)
    assert options["grpc.keepalive_time_ms"] >= 2 * options["grpc.http2.min_ping_interval_without_data_ms"]


def test_a_site_that_is_sent_away_for_pinging_comes_back(tmp_path, monkeypatch):
    job = make_job(tmp_path, training={"rounds": 1})
    with Loopback(job, tmp_path).serving() as loopback:
        monkeypatch.setattr(channel, "OPTIONS", [*(dict(channel.OPTIONS) | {"grpc.keepalive_time_ms": 50}).items()])
        obstacles, diagnose = [], Diagnosis.obstacle
        monkeypatch.setattr(Diagnosis, "obstacle", lambda *a: obstacles.append(a[1].details()) or diagnose(*a))
        loopback.start_all(PARTITIONS)
        until(lambda: any("ping" in details.lower() for details in obstacles), 30)
        loopback.run()

    assert_whole(loopback, job, tmp_path)


def test_ten_sites_with_random_delays_and_one_that_answers_a_round_late(tmp_path, caplog):
    job = make_job(tmp_path, federation={"sites": 10, "round_timeout": 8.0}, training={"rounds": 3})
    partitions, rng = blob_sites(*range(10, 20)), random.Random(0)

    def late_for_round_one(number):
        if number == 1:
            until(lambda: loopback.coordinator.progress.round == 1 and loopback.sessions.exchange)
        return 0

    with Loopback(job, tmp_path).serving() as loopback:
        delays = [late_for_round_one, *[lambda _: rng.uniform(0, 0.2)] * 9]
        sites = [loopback.start(slowed(loopback.site(f"site-{i}", partitions[i]), delays[i])) for i in range(10)]
        until(lambda: len(loopback.sessions.connected()) == 10)
        loopback.run()

    assert [len(record.sites) for record in loopback.rounds()] == [9, 10, 10]
    assert "no answer from site-0" in caplog.text
    assert {site.result(30).rounds_completed for site in sites} == {3}


def test_sites_behind_one_address_are_told_apart_by_their_certificates(tmp_path):
    job = make_job(tmp_path)
    with Loopback(job, tmp_path).serving() as loopback, relaying(loopback.port) as relay:
        first, *_ = loopback.start_all(PARTITIONS, port=relay.port)
        until(lambda: len(loopback.sessions.connected()) == 3)
        twin = loopback.start(loopback.site("site-0", PARTITIONS[0], state="elsewhere"), relay.port)
        with pytest.raises(InputError, match="another site is connected as site-0"):
            twin.result(30)
        restarted = loopback.start(loopback.site("site-0", PARTITIONS[0]), relay.port)
        with pytest.raises(RunError, match="another process has connected as site-0"):
            first.result(30)
        loopback.run()

    assert restarted.result(30).rounds_completed == 2
    assert_whole(loopback, job, tmp_path)


def test_sites_outlast_their_coordinator(tmp_path):
    job = make_job(tmp_path, aggregation=MASKED, strategy={"name": "scaffold"}, training={"rounds": 3})
    loopback = Loopback(job, tmp_path)
    sites = loopback.start_all(PARTITIONS)
    with loopback.serving(), pytest.raises(ZeroDivisionError):
        loopback.run(lambda record: 1 / (record.round - 2))
    with loopback.serving():
        loopback.run()

    assert {site.result(30).stop_reason for site in sites} == {"completed"}
    assert_whole(loopback, job, tmp_path)


@pytest.fixture
def proxied(tmp_path, monkeypatch):
    """A site that dials a name which only the proxy knows."""
    from support.federation import AUTHORITY

    job = make_job(tmp_path, federation={"sites": 1})
    with (
        Loopback(job, tmp_path).serving(AUTHORITY.server(["coordinator.invalid", "127.0.0.1"])) as loopback,
        relaying(loopback.port, proxy="Basic bWU6c2VjcmV0") as proxy,  # me:secret
    ):
        yield (
            loopback,
            proxy,
            lambda host="coordinator.invalid": loopback.start(loopback.site("a", blobs(9)), host=host),
        )


@pytest.mark.parametrize(("variable", "scheme"), [("https_proxy", "http://"), ("HTTPS_PROXY", "")])
def test_a_site_behind_an_http_proxy(proxied, monkeypatch, caplog, variable, scheme):
    loopback, proxy, start = proxied
    monkeypatch.setenv(variable, f"{scheme}me:secret@127.0.0.1:{proxy.port}/")
    site = start()

    assert loopback.run() == site.result(30)
    assert proxy.requests[0].startswith(f"CONNECT coordinator.invalid:{loopback.port} ")
    assert f"through the proxy 127.0.0.1:{proxy.port}" in caplog.text
    assert "secret" not in caplog.text


def test_a_proxy_that_wants_a_password_or_is_to_be_passed_by(proxied, monkeypatch):
    loopback, proxy, start = proxied
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.port}")
    assert "The proxy wants a password" in str(start().exception(30))
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.1")
    site = start("127.0.0.1")

    assert loopback.run() == site.result(30)


def test_rounds_and_a_thousand_connections_leave_nothing_open(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BURST_OF_CALLS", 2000)
    job = make_job(tmp_path, model={"factory": "mlp", "args": {"width": 300}}, training={"rounds": 200})
    process, descriptors = psutil.Process(), {}
    with Loopback(job, tmp_path).serving() as loopback:
        hello, address = loopback.site("site-0", blobs(2)).hello().SerializeToString(), f"127.0.0.1:{loopback.port}"
        before = process.num_fds()
        for _ in range(1000):
            with dialling.open_channel(address, identity("site-0"))[0] as link:
                assert link.unary_stream(f"/{channel.SERVICE}/Attend")(hello).initial_metadata()
        until(lambda: process.num_fds() <= before + 5, 30)
        sites = [loopback.start(loopback.site(f"site-{index}", blobs(2))) for index in range(3)]
        loopback.run(lambda record: descriptors.update({record.round: process.num_fds()}))

    wait(sites)
    assert descriptors[200] <= descriptors[20] + limits.TRANSFERS_AT_ONCE
    assert len([path for path in tmp_path.glob("run/**/*") if path.is_file()]) < 10


def test_a_name_that_does_not_answer_is_reported_with_the_cause(tmp_path):
    loopback = Loopback(make_job(tmp_path), tmp_path)
    with pytest.raises(RunError, match="Connection refused"):
        Connection(loopback.site("a", blobs(5)), f"127.0.0.1:{loopback.port}", 0.2, 0.2).work()


def test_a_forwarder_with_no_coordinator_behind_it_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr("tabir_client.diagnosis.HANG_UP_SECONDS", 0.1)
    loopback = Loopback(make_job(tmp_path), tmp_path)
    with relaying(loopback.port) as relay, pytest.raises(RunError, match="No coordinator"):
        loopback.start(loopback.site("a", blobs(5)), relay.port, patience=1.5).result(30)
