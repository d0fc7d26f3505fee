import signal
import threading

import pytest

from support.commands import until
from support.jobs import blobs, make_job
from support.loopback import Loopback, in_thread
from support.relay import relaying
from tabir_client.connection import Connection
from tabir_client.proxies import proxy_for
from tabir_server.sessions import Sessions


@pytest.mark.parametrize(
    ("no_proxy", "address", "is_direct"),
    [
        ("example.org, 10.0.0.0/8", "10.200.3.4:8443", True),
        ("10.0.0.0/8", "11.0.0.1:8443", False),
        ("192.168.1.7/24 localhost", "192.168.1.200:1", True),
        ("10.0.0.0/8,fd00::/8", "[fd12::1]:8443", True),
        ("::1", "[::1]:8443", True),
        ("10.0.0.0/8,10.0.0.0/99", "hub.test:8443", False),
    ],
)
def test_no_proxy_takes_ranges(monkeypatch, no_proxy, address, is_direct):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(address) is None) == is_direct


def test_every_dial_has_a_fresh_hello(tmp_path, monkeypatch):
    heard, connect = [], Sessions.connect
    monkeypatch.setattr(Sessions, "connect", lambda *given: heard.append(given[2].scores) or connect(*given))
    loopback = Loopback(make_job(tmp_path, federation={"sites": 2}), tmp_path)
    with loopback.serving(), relaying(loopback.port) as relay:
        site = loopback.site("a", blobs(9))
        loopback.start(site, relay.port, patience=1)
        until(lambda: heard)
        later = site.hello()
        later.scores = True
        site.hello = lambda: later
        relay.cut_all()
        until(lambda: len(heard) > 1)

    assert heard[:2] == [False, True]


def test_a_waiting_site_heeds_a_signal_that_another_thread_received(tmp_path):
    def interrupt():
        until(loopback.sessions.connected)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
            connection = Connection(loopback.site("a", blobs(9)), f"127.0.0.1:{loopback.port}", 60, 60)
            in_thread(interrupt)
            with pytest.raises(KeyboardInterrupt):
                connection.work()
            until(lambda: not loopback.sessions.connected())
    finally:
        signal.signal(signal.SIGUSR1, before)
