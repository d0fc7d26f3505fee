"""All that the engine asks of a network, and the one place that decides whether an answer counts."""

import logging
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from tabir_core.errors import ProtocolError
from tabir_core.network.message import Message
from tabir_core.tensors import Layout, check_layout, first_non_finite
from tabir_protos.federation_pb2 import Envelope

log = logging.getLogger(__name__)

REMINDER_SECONDS = 30.0
MOST_NAMED = 20


class Exchange:
    """One request to each of several sites, and at most one answer from each."""

    def __init__(
        self, requests: Mapping[str, Message], receive: Callable[[str, Message], None], expect: Layout
    ) -> None:
        self.id = secrets.token_hex(8)
        self.requests = requests
        self.awaited = set(requests)
        self._receive = receive
        self._expect = expect
        for request in requests.values():
            request.envelope.id = self.id

    def wants(self, site: str, envelope: Envelope) -> bool:
        return envelope.id == self.id and site in self.awaited

    def check(self, envelope: Envelope, layout: Layout) -> None:
        """What can be refused from the envelope alone, before any tensor is received."""
        if envelope.WhichOneof("kind") != "reply":
            raise ProtocolError("the message is not a reply")
        check_layout(layout, {} if envelope.reply.declined else self._expect)

    def submit(self, site: str, answer: Message) -> bool:
        """False for a late or repeated answer. A malformed one raises ProtocolError, and is the site's only one."""
        if not self.wants(site, answer.envelope):
            return False
        try:
            self.check(answer.envelope, layout := answer.layout)
            # Masked words are integers, and need not be read from disk for this.
            if any(spec.dtype.is_floating_point for spec in layout.values()) and (
                name := first_non_finite(answer.tensors)
            ):
                raise ProtocolError(f"tensor {name!r} holds NaN or infinity")
            self._receive(site, answer)
        except ProtocolError as error:
            self.refuse(site, error)
            raise
        self.awaited.discard(site)
        return True

    def refuse(self, site: str, error: ProtocolError) -> None:
        log.warning("Refused an answer from %s: %s.", site, error)
        self.awaited.discard(site)


class Transport(Protocol):
    delivers_result: bool = True
    # Whether `carry` stops waiting at its timeout, as it does not for simulated sites that it calls itself.
    has_deadlines: bool = True

    def present(self) -> Collection[str]:
        """The admitted sites that can be reached."""

    def is_present(self, site: str) -> bool:
        return site in self.present()

    def now(self) -> float:
        """Seconds, by the clock that `wait` and `carry` follow."""

    def wait(self, seconds: float) -> None:
        """May return early, and does when a site arrives."""

    def carry(self, exchange: Exchange, timeout: float) -> None:
        """Delivers the requests and submits answers on the caller's thread, until no site present is awaited."""


def some_of(sites: Sequence[str]) -> str:
    """For a line of the log."""
    others = len(sites) - MOST_NAMED
    return ", ".join(sites[:MOST_NAMED]) + f" and {others} others" * (others > 0)
