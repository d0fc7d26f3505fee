"""Whoever or whatever is refused, the other sites finish the run."""

import threading
import time
from dataclasses import replace

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from torch.testing import assert_close

from support.commands import until
from support.federation import AUTHORITY, SERVER, Federation, identity
from support.jobs import MASKED, blob_sites, blobs, make_job
from support.loopback import Loopback, in_thread
from tabir_client import diagnosis, dialling
from tabir_core.errors import InputError, RunError
from tabir_core.network import channel, frames, pem
from tabir_core.network.authority import Authority
from tabir_core.network.frames import Assembler, MemorySink, to_frames
from tabir_core.network.message import Message
from tabir_core.network.peer import key_fingerprint
from tabir_protos import federation_pb2 as wire
from tabir_server import limits, service

PARTITIONS = blob_sites(20, 70, 130, 200)
FOUR = {"sites": 4}
WEIGHT, BIAS = "strategy/delta/1.weight", "strategy/delta/1.bias"


class ByHand:
    """The fourth site, with each call made by the test."""

    def __init__(self, loopback, own=None):
        self.site = loopback.site("site-3", PARTITIONS[3])
        self.link, _ = dialling.open_channel(f"127.0.0.1:{loopback.port}", own or identity("site-3"))

    def attend(self, hello=None):
        hello = self.site.hello().SerializeToString() if hello is None else hello
        self.call = self.link.unary_stream(f"/{channel.SERVICE}/Attend")(hello, timeout=60)
        return self.call

    def answer_to_next_request(self):
        assembler = Assembler(lambda envelope, layout: MemorySink(layout))
        return self.site.answer(next(filter(None, map(assembler.feed, self.call))))

    def upload(self, frames):
        return wire.Ack.FromString(
            self.link.stream_unary(f"/{channel.SERVICE}/Answer")(iter(frames), timeout=60)
        ).outcome


@pytest.fixture(scope="module")
def model_of_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    federation = Federation(make_job(folder, federation=FOUR, training={"rounds": 1}), PARTITIONS, folder)
    federation.absent = {"site-3"}
    federation.run()
    return federation.model()


def with_tensors(answer, **changes):
    return to_frames(Message(answer.envelope, answer.tensors | changes))


def announcing(answer, **header):
    envelope = answer.envelope.SerializeToString() + wire.Envelope(tensors=[header]).SerializeToString()
    return [wire.Frame(envelope_size=len(envelope), data=envelope, checksum=0).SerializeToString()]


def endless(answer):
    frame = wire.Frame.FromString(next(to_frames(answer)))
    yield wire.Frame(envelope_size=frame.envelope_size, data=frame.data.ljust(frames.FRAME_DATA)).SerializeToString()
    while True:
        yield wire.Frame(data=bytes(frames.FRAME_DATA)).SerializeToString()


UPLOADS = {
    "holds NaN or infinity": lambda a: with_tensors(a, **{BIAS: torch.tensor([0, torch.inf, 0])}),
    r"is float32\[4\], but should be float32\[3\]": lambda a: with_tensors(a, **{BIAS: torch.zeros(4)}),
    r"'extra' is float32\[1099511627776\], but should be absent": lambda a: announcing(
        a, name="extra", dtype="float32", shape=[2**40]
    ),
    "impossible type or shape": lambda a: announcing(a, name=WEIGHT, dtype="object", shape=[3, 4]),
    "longer than its envelope announced": endless,
    "an envelope must have 1 to 2097152 bytes": lambda a: [
        wire.Frame(envelope_size=2**31, checksum=0).SerializeToString()
    ],
    "not a well-formed Frame": lambda a: [b"\xff" * 9],
    "does not match its checksum": lambda a: [frame[:-1] + bytes([frame[-1] ^ 1]) for frame in to_frames(a)],
    "not a reply": lambda a: to_frames(Message(wire.Envelope(id=a.envelope.id, step=wire.Step()), a.tensors)),
}


@pytest.mark.parametrize("message", UPLOADS)
def test_a_bad_upload(tmp_path, caplog, model_of_three, message):
    job = make_job(tmp_path, federation=FOUR, training={"rounds": 1})
    with Loopback(job, tmp_path).serving() as loopback:
        loopback.start_all(PARTITIONS[:3])
        (fourth := ByHand(loopback)).attend()
        run = in_thread(loopback.run)
        with pytest.raises(grpc.RpcError, match=message) as refusal:
            fourth.upload(UPLOADS[message](fourth.answer_to_next_request()))
        fourth.upload(to_frames(fourth.answer_to_next_request()))
        assert run.result(30).stop_reason == "completed"

    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert f"Refused an answer from site-3: {refusal.value.details()}" in caplog.text
    assert_close(loopback.model(), model_of_three)


def test_a_frame_over_the_cap_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with Loopback(make_job(tmp_path, federation={"sites": 1}), tmp_path).serving() as loopback:
        monkeypatch.setattr(channel, "OPTIONS", [])
        fourth = ByHand(loopback)
        assert "larger than max" in fourth.attend(bytes(frames.MAX_FRAME + 1)).details()


def test_a_replayed_upload_does_not_count_in_its_own_round_or_the_next(tmp_path, caplog):
    with Loopback(make_job(tmp_path, federation={"sites": 1}), tmp_path).serving() as loopback:
        (only := ByHand(loopback)).attend()
        run = in_thread(loopback.run)
        first = list(to_frames(only.answer_to_next_request()))
        outcomes = [only.upload(first), only.upload(first)]
        second = only.answer_to_next_request()
        outcomes += [only.upload(first), only.upload(to_frames(second))]
        only.upload(to_frames(only.answer_to_next_request()))
        run.result(30)

    assert outcomes == [wire.OUTCOME_ACCEPTED, *[wire.OUTCOME_NOT_AWAITED] * 2, wire.OUTCOME_ACCEPTED]
    assert "An answer from site-3 does not count" in caplog.text


def test_an_upload_that_stalls_gives_way_to_the_sites_next(tmp_path):
    job = make_job(
        tmp_path, model={"factory": "mlp", "args": {"width": 1000}}, federation={"sites": 1}, training={"rounds": 1}
    )
    with Loopback(job, tmp_path).serving() as loopback:
        (only := ByHand(loopback)).attend()
        run, over = in_thread(loopback.run), threading.Event()
        whole = list(to_frames(only.answer_to_next_request()))

        def stalling():
            yield whole[0]
            over.wait(60)

        stalled = in_thread(only.upload, stalling())
        until(lambda: loopback.sessions.traffic["received"])
        assert (only.upload(whole), stalled.result(30)) == (wire.OUTCOME_ACCEPTED, wire.OUTCOME_NOT_AWAITED)
        over.set()
        only.upload(to_frames(only.answer_to_next_request()))
        run.result(30)


def test_calls_past_the_rate_are_refused_for_that_site_alone(tmp_path):
    with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
        eager, began, calls = ByHand(loopback), time.monotonic(), 0
        with pytest.raises(grpc.RpcError, match="the limit is 120 at once and 2 a second"):
            for calls in range(10_000):  # noqa: B007
                eager.upload([])
        assert limits.BURST_OF_CALLS - 1 <= calls <= limits.BURST_OF_CALLS + 2 * (time.monotonic() - began)
        loopback.start_all(PARTITIONS[:3])
        assert loopback.run().stop_reason == "completed"


def foreign():
    """It trusts this coordinator, so only the coordinator can find fault."""
    other = Authority.create().site("site-3")
    return replace(other, authority=(*other.authority, *SERVER.authority))


@pytest.mark.parametrize(
    ("own", "failure"),
    [(foreign(), RunError), (AUTHORITY.site("site-3", days=-0.01), InputError), (SERVER, InputError)],
    ids=["foreign", "expired", "server"],
)
def test_a_certificate_that_tls_rejects(tmp_path, monkeypatch, own, failure):
    monkeypatch.setattr(diagnosis, "HANG_UP_SECONDS", 0.3)
    with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
        with pytest.raises(failure, match="does not accept this site's certificate"):
            loopback.start(loopback.site("site-3", blobs(5), own=own)).result(30)
        loopback.start_all(PARTITIONS[:3])
        assert list(loopback.run().sites) == ["site-0", "site-1", "site-2"]


PINS = {f"site-{index}": key_fingerprint(identity(f"site-{index}").chain[0]) for index in range(3)}


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (AUTHORITY.site("site-0"), "the key of 'site-0' is not the one in federation.pins"),
        (identity("odd"), "not among"),
    ],
)
def test_with_pins_the_authority_can_neither_replace_a_site_nor_add_one(tmp_path, own, message):
    with Loopback(make_job(tmp_path), tmp_path).serving(replace(SERVER, pins=PINS)) as loopback:
        with pytest.raises(InputError, match=message):
            loopback.start(loopback.site(own.name, blobs(5), own=own, state="odd")).result(30)
        loopback.start_all(PARTITIONS[:3])
        assert list(loopback.run().sites) == list(PINS)


@pytest.mark.parametrize("how", ["pins", "revoked"])
def test_a_site_does_not_mask_with_a_peer_that_it_rejects_whatever_the_coordinator_admits(tmp_path, caplog, how):
    job = make_job(tmp_path, federation=FOUR, aggregation=MASKED, training={"rounds": 1})
    federation, fourth = Federation(job, PARTITIONS, tmp_path), identity("site-3").chain[0]
    (listed := tmp_path / "site-0-revoked.pem").write_bytes(AUTHORITY.revoke([fourth], []).public_bytes(pem.PEM))
    own = identity("site-0")
    federation.sites["site-0"].identity = replace(own, pins=PINS) if how == "pins" else own.heeding(listed)
    federation.run()

    assert federation.rounds()[0]["sites"] == ["site-1", "site-2", "site-3"]
    assert "site-0 declines: " in caplog.text


def test_a_site_that_is_revoked_is_out_at_once_and_for_good(tmp_path, caplog):
    job = make_job(tmp_path, federation=FOUR | {"round_timeout": 3.0}, aggregation=MASKED, training={"rounds": 3})
    listed = AUTHORITY.revoke([identity("site-3").chain[0]], []).public_bytes(pem.PEM)
    changes = {1: listed, 2: b"half a file"}
    with Loopback(job, tmp_path).serving() as loopback:
        *_, fourth = loopback.start_all(PARTITIONS)
        until(lambda: len(loopback.sessions.connected()) == 4)
        loopback.run(lambda record: (tmp_path / "revoked.pem").write_bytes(changes.get(record.round, b"")))
        again = loopback.start(loopback.site("site-3", PARTITIONS[3]))
        assert "has been revoked" in str(again.exception(30))

    assert [len(record.sites) for record in loopback.rounds()] == [4, 3, 3]
    assert "has been revoked" in str(fourth.exception(30))
    assert "The earlier list stays in force" in caplog.text


def test_a_certificate_that_expires_on_an_open_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "RECHECK_SECONDS", 0.1)
    with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
        site = loopback.site("a", blobs(5))
        site.identity = AUTHORITY.site("a", days=3 / 86400)
        with pytest.raises(RunError, match=r"has expired. Ask for `tabir certs renew`"):
            loopback.start(site).result(30)
        assert not loopback.sessions.present()


@pytest.mark.parametrize("name", ["", channel.SERVICE])
def test_the_standard_health_service_answers_a_member(tmp_path, name):
    with Loopback(make_job(tmp_path), tmp_path).serving() as loopback:
        stub = health_pb2_grpc.HealthStub(ByHand(loopback).link)
        assert stub.Check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
