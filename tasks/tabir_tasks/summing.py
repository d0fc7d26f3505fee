"""The site's side of any task that is one release a round, of sums over all of its records."""

from abc import abstractmethod
from collections.abc import Mapping

from torch import Tensor

from tabir_core.data.records import Records
from tabir_core.data.units import Units
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors


class Summing(SiteTask):
    keeps_state = False

    def __init__(self, records: Records, sensitivity: float, *, private: bool) -> None:
        self._records, self._sensitivity, self._units = records, sensitivity, Units(records, by_person=private)
        self.rows = len(self._units)

    @abstractmethod
    def sums(self, broadcast: Mapping[str, Tensor], portions: Tensor) -> Tensors:
        """A record moves them by at most its portion of the sensitivity."""

    def releases(self, public_rows: int) -> tuple[float, int]:
        return 1.0, 1

    def contribute(
        self,
        broadcast: Mapping[str, Tensor],
        state: Tensors | None,
        round_number: int,
        mechanism: NoiseMechanism | None,
    ) -> tuple[Tensors, Tensors]:
        sums = self.sums(broadcast, self._units.portions)
        return mechanism.release(sums, self._sensitivity) if mechanism else sums, Tensors()
