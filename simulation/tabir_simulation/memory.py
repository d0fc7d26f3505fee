"""The transport of a simulation in one process: a request is a call."""

from collections.abc import Collection
from contextlib import suppress

from tabir_core.errors import ProtocolError
from tabir_core.network.message import Message
from tabir_server.transport import Exchange, Transport
from tabir_simulation.population import Population
from tabir_simulation.scenario import site_name


class MemoryTransport(Transport):
    has_deadlines = False

    def __init__(self, population: Population) -> None:
        self._population = population
        self._names = frozenset(map(site_name, range(len(population))))
        self._clock = 0.0
        self.delivers_result = population.is_small

    def present(self) -> Collection[str]:
        return self._names

    def now(self) -> float:
        return self._clock

    def wait(self, seconds: float) -> None:
        self._clock += seconds  # nothing can change meanwhile

    def carry(self, exchange: Exchange, timeout: float) -> None:
        for name in self._population.largest_first(exchange.requests):
            self._submit(exchange, name, self._population.answer(name, exchange.requests[name]))

    @staticmethod
    def _submit(exchange: Exchange, name: str, answer: Message) -> None:
        with suppress(ProtocolError):  # the exchange has logged it, and gone on without this site
            exchange.submit(name, answer)
