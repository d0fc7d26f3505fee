"""The transport of a simulation in one process: a request is a call."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from tabir_client.site import Site
from tabir_core.errors import ProtocolError
from tabir_server.transport import Exchange, Transport


class MemoryTransport(Transport):
    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._sites = sites
        self._clock = 0.0

    def present(self) -> Collection[str]:
        return self._sites.keys()

    def now(self) -> float:
        return self._clock

    def wait(self, seconds: float) -> None:
        self._clock += seconds  # nothing can change meanwhile

    def carry(self, exchange: Exchange, timeout: float) -> None:
        for name, request in exchange.requests.items():
            answer = self._sites[name].answer(request)
            with suppress(ProtocolError):  # the exchange has logged it, and gone on without this site
                exchange.submit(name, answer)
