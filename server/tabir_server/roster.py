"""Who belongs to a run."""

from tabir_core.agreement import Agreement
from tabir_core.errors import ProtocolError
from tabir_core.job.terms import differences
from tabir_protos.federation_pb2 import PROTOCOL_VERSION, Hello

MAX_ROWS = 1 << 40


class Roster:
    """The first `federation.sites` names that come with the same job keep their places for the whole run."""

    def __init__(self, agreement: Agreement, weights: dict[str, int]) -> None:
        self._agreement = agreement
        self.weights = dict(weights)
        # Sites at their privacy cap. One that joins again is asked again, since its operator may have raised it.
        self.withdrawn: set[str] = set()

    def admit(self, site: str, hello: Hello) -> None:
        if hello.protocol != PROTOCOL_VERSION:
            raise ProtocolError(
                f"the coordinator speaks protocol {PROTOCOL_VERSION} and the site {hello.protocol}. "
                "Upgrade Tabir on the side with the lower number"
            )
        if mismatch := differences(self._agreement.terms, hello.terms, "at the coordinator", "at the site"):
            raise ProtocolError(f"the two copies of the job differ: {mismatch}. Use the same job on both sides")
        if not 0 < hello.rows <= MAX_ROWS:
            raise ProtocolError(f"a site must have 1 to {MAX_ROWS} rows, not {hello.rows}")
        places = self._agreement.settings.federation.sites
        if site not in self.weights and len(self.weights) >= places:
            raise ProtocolError(f"the job is for {places} sites, and others have taken every place")
        if self.weights.setdefault(site, hello.rows) != hello.rows:
            raise ProtocolError(
                f"{site} joined this run with {self.weights[site]} rows and now has {hello.rows}. "
                "Use the same data, or start a new run in another folder"
            )
        self.withdrawn.discard(site)
