"""What the engine needs to know of a job. Each party builds it from its own copy."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from tabir_core.aggregation import masked
from tabir_core.aggregation.hook import Aggregation, Attempt
from tabir_core.job.settings import Settings
from tabir_core.job.terms import Terms, digest_of
from tabir_core.network.identity import Identity
from tabir_core.task import Shapes
from tabir_core.tensors import Tensors, first_non_finite, tensors_hash
from tabir_protos.federation_pb2 import Open


@dataclass(frozen=True)
class Agreement:
    settings: Settings
    terms: Terms
    shapes: Shapes
    aggregation: Aggregation

    @cached_property
    def digest(self) -> str:
        return digest_of(self.terms)

    @cached_property
    def for_scoring(self) -> "Agreement":
        return Agreement(
            self.settings.for_scoring,
            {**self.terms, "records": "held out"},
            Shapes(self.shapes.result, self.shapes.scores, self.shapes.result, weighted=False),
            self.aggregation,
        )

    def paid_phase(self, opening: Open) -> int:
        """The phase of an attempt, from 0, whose answer a site's ledger is charged for.

        A share of noise is paid for in every attempt. So where an attempt can fail for a late site, the charge waits
        until the contribution leaves, by when a quorum has answered twice. Any other update is paid for once, at the
        start, since whether it can be summed tells of its values.
        """
        waits = self.settings.shares_noise and opening.timeout > 0 and not opening.scoring
        return masked.CONTRIBUTION_PHASE if waits else 0

    def attempt(self, opening: Open, broadcast: "Broadcast", identity: Identity) -> Attempt:
        cohort = tuple(opening.cohort)

        def binding() -> bytes:
            facts = [agreed.digest, opening.run, opening.round, opening.attempt, cohort, opening.cohort_weight]
            return hashlib.sha256(json.dumps([*facts, broadcast.hash]).encode()).digest()

        agreed = self.for_scoring if opening.scoring else self
        # Shares of noise are added exactly as they are. Anything else is weighted, as every method expects.
        layout, weighted = agreed.shapes.contribution, not agreed.settings.shares_noise
        return Attempt(cohort, opening.cohort_weight, self.settings.quorum, layout, identity, binding, weighted)


class Broadcast(Tensors):
    """A round's tensors. Each pass over them is made once, however many simulated sites ask, and only if one does."""

    @cached_property
    def hash(self) -> str:
        return tensors_hash(self)

    @cached_property
    def first_non_finite(self) -> str | None:
        return first_non_finite(self)
