"""The plainest transport: sites that are already built, and are called in turn."""

from collections.abc import Collection, Mapping

from tabir_client.site import Site
from tabir_server.transport import Exchange, Transport


class DirectTransport(Transport):
    delivers_result = has_deadlines = False

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._sites, self._clock = sites, 0.0

    def present(self) -> Collection[str]:
        return self._sites.keys()

    def now(self) -> float:
        return self._clock

    def wait(self, seconds: float) -> None:
        self._clock += seconds

    def carry(self, exchange: Exchange, timeout: float) -> None:
        for name, request in exchange.requests.items():
            exchange.submit(name, self._sites[name].answer(request))
