"""gRPC ignores what it does not understand, so each of these checks what it does and not what it was told."""

import base64
import gc
import select
import socket
import struct
from contextlib import contextmanager

import grpc
import pytest

from support.commands import free_port
from support.federation import AUTHORITY, identity
from support.jobs import blobs, make_job
from support.loopback import Loopback, in_thread
from support.relay import relaying
from tabir_client import dialling
from tabir_core.errors import InputError, ProtocolError
from tabir_core.network import channel
from tabir_server import limits


@pytest.fixture
def loopback(tmp_path):
    job = make_job(tmp_path, federation={"sites": 1})
    with Loopback(job, tmp_path).serving(AUTHORITY.server(["127.0.0.1", "hub.test", "unix"])) as serving:
        yield serving


def attend(loopback, link, **options):
    return link.unary_stream(f"/{channel.SERVICE}/Attend")(
        loopback.site("a", blobs(9)).hello().SerializeToString(), timeout=20, **options
    )


def is_admitted(call):
    return channel.ADMITTED in dict(call.initial_metadata() or ())


def test_a_link_that_falls_silent_behind_a_relay_is_given_up_after_the_heartbeats_time(loopback, monkeypatch):
    hurried = [(name, value // 20 if name.endswith("_ms") else value) for name, value in channel.OPTIONS]
    monkeypatch.setattr(channel, "OPTIONS", hurried)
    with relaying(loopback.port) as relay, dialling.open_channel(f"127.0.0.1:{relay.port}", identity("a"))[0] as link:
        assert is_admitted(call := attend(loopback, link))
        relay.deaf = True
        assert call.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(("given", "meant"), [("me:p%40ss%2F", "me:p@ss/"), ("me@corp:word", "me@corp:word")])
def test_a_proxys_password_may_hold_any_sign(loopback, monkeypatch, given, meant):
    with relaying(loopback.port, proxy=f"Basic {base64.b64encode(meant.encode()).decode()}\r") as proxy:
        monkeypatch.setenv("https_proxy", f"http://{given}@127.0.0.1:{proxy.port}")
        with dialling.open_channel(f"127.0.0.1:{free_port()}", identity("a"))[0] as link:
            assert is_admitted(attend(loopback, link))


def test_a_proxy_without_a_port_is_at_80_and_a_malformed_one_is_refused_unshown(monkeypatch):
    given = {}
    monkeypatch.setattr(grpc, "secure_channel", lambda target, credentials, options: given.update(options))
    monkeypatch.setenv("https_proxy", "proxy.test")
    dialling.open_channel("hub.test:1", identity("a"))
    assert given["grpc.http_proxy"] == "http://proxy.test:80"

    monkeypatch.setenv("https_proxy", "http://me:secret/word@proxy.test")
    with pytest.raises(InputError, match="percent") as raised:
        dialling.open_channel("hub.test:1", identity("a"))
    assert "secret" not in str(raised.value)


@contextmanager
def name_server(monkeypatch):
    """Yields a list. Any name resolves to the last address in it."""
    addresses, dial = [], grpc.secure_channel

    def serve():
        while server.fileno() >= 0:
            if select.select([server], [], [], 0.05)[0]:
                query, asker = server.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                record = b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 0, 4) + socket.inet_aton(addresses[-1])
                wants_ipv4 = question[-4:-2] == b"\0\1"
                head = query[:2] + struct.pack(">5H", 0x8180, 1, wants_ipv4, 0, 0)
                server.sendto(head + question + record * wants_ipv4, asker)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        own = f"dns://127.0.0.1:{server.getsockname()[1]}/"
        monkeypatch.setattr(grpc, "secure_channel", lambda to, *rest: dial(own + to.removeprefix("dns:///"), *rest))
        in_thread(serve)
        yield addresses


def test_a_coordinator_that_moved_to_another_address_is_soon_found(loopback, monkeypatch):
    with name_server(monkeypatch) as addresses:
        addresses.append("127.0.0.2")
        with dialling.open_channel(f"hub.test:{loopback.port}", identity("a"))[0] as link:
            assert "127.0.0.2" in attend(loopback, link).details()
            addresses.append("127.0.0.1")
            assert is_admitted(attend(loopback, link, wait_for_ready=True))


def test_a_host_named_like_one_of_grpcs_schemes_is_a_host(loopback, monkeypatch):
    with relaying(loopback.port, proxy="CONNECT unix:1 ") as proxy:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.port}")
        with dialling.open_channel("unix:1", identity("a"))[0] as link:
            assert is_admitted(attend(loopback, link))


def test_a_long_refusal_in_any_script_arrives(loopback, monkeypatch):
    def refuse(*_):
        raise ProtocolError("\U00020bb7" * 5000)

    monkeypatch.setattr(loopback.sessions, "connect", refuse)
    with dialling.open_channel(f"127.0.0.1:{loopback.port}", identity("a"))[0] as link:
        assert attend(loopback, link).code() is grpc.StatusCode.FAILED_PRECONDITION


def test_calls_that_have_ended_do_not_wait_for_the_garbage_collector_to_make_room(loopback):
    """An idle coordinator may not collect for hours."""
    gc.disable()
    try:
        with dialling.open_channel(f"127.0.0.1:{loopback.port}", identity("a"))[0] as link:
            refused, late = (
                link.unary_stream(f"/{channel.SERVICE}/Attend"),
                link.unary_unary(f"/{channel.SERVICE}/Answer"),
            )
            for _ in range(3 * limits.STREAMS_A_CONNECTION):
                assert refused(b"", timeout=20).code() is grpc.StatusCode.FAILED_PRECONDITION
                late(b"", timeout=20)
    finally:
        gc.enable()
