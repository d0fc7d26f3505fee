"""Whether two sets of records are the same, or have some in common."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tabir_core.data.records import Joined, Records, TensorRecords, in_order
from tabir_core.errors import InputError
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import raw_bytes


def checksum_of(records: Records) -> str:
    """Of the records in their order. It can confirm a guess at them, so it is as private as they are."""
    digest = xxhash.xxh3_128()
    with seeded_torch(0):  # a loader may augment at random
        for batch in in_order(records):
            for part in (*tree_leaves(batch.inputs), batch.targets):
                digest.update(raw_bytes(part))
    return digest.hexdigest()


def refuse_overlap(training: Sequence[Records], held_out: Sequence[Records]) -> None:
    """Each set has a budget of its own, so a record or a person in both would be charged twice without its showing."""
    ours, theirs = (torch.cat([torch.zeros(0, dtype=torch.int64), *_identities(side)]) for side in (training, held_out))
    if both := int(torch.isin(theirs.unique(), ours).sum()):
        raise InputError(
            f"{both} of the held-out records' ids are in --data too. Keep each person in one file. "
            "If an id only numbers the rows of a file, remove it from the schema."
        )
    if copies := overlap(Joined(training), whole := Joined(held_out)):
        raise InputError(f"{copies} of the {len(whole)} held-out records are in --data too. Keep each in one only.")


def overlap(first: Records, second: Records) -> int:
    """How many of the second's records are among the first's; or 0, if chance explains them."""
    seen, wanted = _counted(first), _counted(second)
    # Where records have few values, some are alike by chance: about as many as are within the first.
    by_chance = 1 - sum(count == 1 for count in seen.values()) / seen.total()
    copies, expected = sum(count for one, count in wanted.items() if one in seen), by_chance * wanted.total()
    return copies if seen == wanted or copies > expected + 4 * (expected + 0.5) ** 0.5 else 0


def _identities(sets: Sequence[Records]) -> list[Tensor]:
    found = (
        records.ids if isinstance(records, TensorRecords) and records.owners is None else records.people()
        for records in sets
    )
    return [own for own in found if own is not None]


def _counted(records: Records) -> Counter[bytes]:
    found = Counter[bytes]()
    for batch in in_order(records):
        for parts in zip(*tree_leaves(batch.inputs), batch.targets, strict=True):
            found[hashlib.sha256(b"".join(raw_bytes(part.float()) for part in parts)).digest()] += 1
    return found
