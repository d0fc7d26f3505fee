"""Which records a site trains on and which it holds out, so that it can tell whether any may have changed sides."""

import hashlib
from typing import NamedTuple, Self

from torch.utils._pytree import tree_leaves

from tabir_core.data.records import Records, in_order
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import raw_bytes


class Sides(NamedTuple):
    """The hashes of two sets that were found to share no record. They never leave the site."""

    training: str
    held_out: str

    @classmethod
    def of(cls, training: Records, held_out: Records | None) -> Self:
        return cls(_hash(training), _hash(held_out) if held_out else "")

    def agrees_with(self, other: "Sides") -> bool:
        """A set that stayed the same was checked against both versions of the other, so no record has crossed."""
        return self.training == other.training or self.held_out == other.held_out


def _hash(records: Records) -> str:
    digest = hashlib.sha256()
    with seeded_torch(0):  # a loader may augment at random
        for batch in in_order(records):
            for part in (*tree_leaves(batch.inputs), batch.targets):
                digest.update(raw_bytes(part))
    return digest.hexdigest()
