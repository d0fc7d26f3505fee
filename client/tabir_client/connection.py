"""A site's link to the coordinator. Work outlives a connection: one thread listens and redials while another trains."""

import logging
import random
import threading
import time
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import grpc

from tabir_client.dialling import Diagnosis, open_channel
from tabir_client.site import Site
from tabir_core.errors import ProtocolError, RunError
from tabir_core.network import channel
from tabir_core.network.frames import Assembler, MemorySink, to_frames
from tabir_core.network.message import Message, parse
from tabir_core.summary import Summary
from tabir_core.tensors import Layout
from tabir_protos import federation_pb2 as wire

log = logging.getLogger(__name__)

Code = grpc.StatusCode

# For a last word, which the coordinator may no longer be there to hear.
PARTING_SECONDS = 5.0


class UnreachableError(RunError):
    """The coordinator stayed out of reach for longer than the site's patience."""

    def __init__(self, address: str, seconds: float, obstacle: str, was_admitted: bool) -> None:
        super().__init__(
            f"No coordinator at {address} for {seconds:g} s ({obstacle}). Check the address and that `tabir server` "
            "is running, then start this site again."
        )
        self.was_admitted = was_admitted


class Connection:
    def __init__(self, site: Site, address: str, patience: float, first_patience: float) -> None:
        """Gives up after `first_patience` seconds without ever being admitted, or `patience` since it last was."""
        self._site, self._address = site, address
        self._patience, self._first_patience = patience, first_patience
        self._hello = site.hello()
        self._channel, self._route = open_channel(address, site.identity)
        self._attend: Any = self._channel.unary_stream(f"/{channel.SERVICE}/Attend")
        self._answer: Any = self._channel.stream_unary(f"/{channel.SERVICE}/Answer")
        # The same call on the wire, but gRPC starts no thread to feed it.
        self._answer_in_one: Any = self._channel.unary_unary(f"/{channel.SERVICE}/Answer")
        self._news = threading.Condition()
        self._closed = threading.Event()
        # Only the newest request matters: the coordinator no longer waits for any before it.
        self._newest: Message | BaseException | None = None
        self.is_admitted = False

    def work(self) -> Summary:
        """Answers requests until the run ends."""
        listener = threading.Thread(target=self._listen, name="tabir-listener", daemon=True)
        listener.start()
        try:
            while self._site.summary is None:
                self._handle(self._next_request())
            return self._site.summary
        finally:
            self._closed.set()
            self._channel.close()
            listener.join()

    def _next_request(self) -> Message:
        with self._news:
            while self._newest is None:
                self._news.wait()
            newest, self._newest = self._newest, None
        if isinstance(newest, BaseException):
            raise newest
        return newest

    def _handle(self, request: Message) -> None:
        try:
            answer = self._site.answer(request)
        except Exception as error:
            with suppress(grpc.RpcError):
                self._upload(self._site.failure(request, error), PARTING_SECONDS)
            raise
        del request
        parting_at = time.monotonic() + PARTING_SECONDS
        backoff = _Backoff()
        while self._newest is None:
            try:
                self._upload(answer, PARTING_SECONDS if self._site.summary else None)
                return
            except grpc.RpcError as error:
                if error.code() is Code.INVALID_ARGUMENT:
                    log.warning("The coordinator refused this site's answer: %r.", error.details())
                    return
            if self._site.summary and time.monotonic() > parting_at:
                return
            with self._news:
                self._news.wait_for(lambda: self._newest is not None, backoff.next())

    def _upload(self, answer: Message, timeout: float | None) -> None:
        first, *second = islice(frames := to_frames(answer), 2)
        if second:
            ack = self._answer(chain([first], second, frames), timeout=timeout)
        else:
            ack = self._answer_in_one(first, timeout=timeout)
        if parse(wire.Ack, ack).outcome != wire.OUTCOME_ACCEPTED:
            log.info("The coordinator no longer needed this answer.")

    def _listen(self) -> None:
        try:
            self._redial()
        except BaseException as error:
            self._post(error)

    def _post(self, news: Message | BaseException) -> None:
        with self._news:
            self._newest = news
            self._news.notify_all()

    def _redial(self) -> None:
        backoff, reached_at, ever_admitted, told = _Backoff(), time.monotonic(), False, False
        diagnosis = Diagnosis(self._address)
        while not self._closed.is_set():
            call, obstacle = self._attend(self._hello.SerializeToString()), ""
            try:
                if channel.ADMITTED in dict(call.initial_metadata() or ()):
                    level = logging.DEBUG if ever_admitted and not told else logging.INFO
                    log.log(level, "Connected to %s.", self._route)
                    backoff, self.is_admitted, ever_admitted, told = _Backoff(), True, True, False
                self._receive(call)
            except grpc.RpcError as error:
                obstacle = diagnosis.obstacle(error, ever_admitted)
            except ProtocolError as error:
                raise RunError(f"The coordinator at {self._address} broke the protocol: {error}.") from error
            finally:
                call.cancel()
            patience = self._patience if ever_admitted else self._first_patience
            if self.is_admitted:
                reached_at, self.is_admitted = time.monotonic(), False
            elif time.monotonic() - reached_at > patience:
                raise UnreachableError(self._route, patience, obstacle, ever_admitted)
            elif not told and not self._closed.is_set() and not self._site.summary:
                log.info("Waiting for the coordinator at %s (%s).", self._route, obstacle)
                told = True
            self._closed.wait(backoff.next())

    def _receive(self, call: Any) -> None:
        def admit(envelope: wire.Envelope, layout: Layout) -> MemorySink:
            self._site.check(envelope, layout)
            return MemorySink(layout)

        assembler = Assembler(admit)
        for data in call:
            if request := assembler.feed(data):
                self._hello.holding, assembler = request.envelope.id, Assembler(admit)
                self._post(request)
                del request


class _Backoff:
    """Doubling waits, with jitter so that sites do not all return at once."""

    def __init__(self) -> None:
        self._seconds = 0.05

    def next(self) -> float:
        self._seconds = min(2 * self._seconds, channel.LONGEST_BACKOFF_SECONDS / 2)
        return self._seconds * random.uniform(0.5, 1)
