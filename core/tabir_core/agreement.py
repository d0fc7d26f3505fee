"""What the engine needs to know of a job. Each party builds it from its own copy."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from tabir_core.aggregation.hook import Aggregation, Attempt
from tabir_core.job.settings import Settings
from tabir_core.job.terms import Terms, digest_of
from tabir_core.network.identity import Identity
from tabir_core.task import Shapes
from tabir_core.tensors import Tensors, fingerprint, first_non_finite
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

    def attempt(self, opening: Open, broadcast: "Broadcast", identity: Identity) -> Attempt:
        cohort = tuple(opening.cohort)

        def binding() -> bytes:
            facts = [self.digest, opening.run, opening.round, opening.attempt, cohort, opening.cohort_weight]
            return hashlib.sha256(json.dumps([*facts, broadcast.fingerprint]).encode()).digest()

        quorum, shapes = self.settings.quorum, self.shapes
        return Attempt(cohort, opening.cohort_weight, quorum, shapes.contribution, identity, binding, shapes.weighted)


class Broadcast(Tensors):
    """A round's tensors. Each pass over them is made once, however many simulated sites ask, and only if one does."""

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self)

    @cached_property
    def first_non_finite(self) -> str | None:
        return first_non_finite(self)
