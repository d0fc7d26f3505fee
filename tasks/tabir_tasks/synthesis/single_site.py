"""The interface of a generator that is fitted at one site, in one stage, with nothing to aggregate."""

from typing import Protocol

from tabir_core.agreement import Agreement
from tabir_core.data.records import Records
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_server.events import Listener
from tabir_tasks.synthesis.gan.generator import Gan
from tabir_tasks.synthesis.generator import Generator


class SingleSiteTask(Protocol):
    """Fits a generator to `records` in the one round of its agreement's plan."""

    agreement: Agreement
    records: Records

    def fit(self, mechanism: NoiseMechanism | None, listener: Listener) -> Generator | Gan:
        """Returns the generator. Under DP, the records reach it only through `mechanism`."""
