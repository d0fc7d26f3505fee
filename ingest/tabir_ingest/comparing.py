"""Finds out whether two sets of records are the same, or have some in common."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tabir_core.data.records import PERSON, Joined, Records, in_order
from tabir_core.errors import InputError
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import raw_bytes
from tabir_ingest.hashing import batch_digests

# So many records, beside copies of the commonest, do not stand in the same order in two files by chance.
LONG_EXCERPT = 30


def checksum_of(records: Records) -> str:
    """Hashes the records in their order. The hash can confirm a guess at them, so it is as private as they are."""
    digest = xxhash.xxh3_128()
    with seeded_torch(0):  # a loader may augment at random
        for batch in in_order(records):
            for part in (*tree_leaves(batch.inputs), batch.targets):
                digest.update(raw_bytes(part))
    return digest.hexdigest()


def refuse_overlap(training: Sequence[Records], held_out: Sequence[Records]) -> None:
    """Refuses held-out records that their ids, or more copies than chance explains, show to be training records."""
    train, test = Joined(training), Joined(held_out)
    train_ids = train.ids()
    for column, ids in test.ids().items():
        if column in train_ids and (both := int(torch.isin(ids[ids != 0].unique(), train_ids[column]).sum())):
            raise InputError(
                f"{both} of the held-out records' ids are in --data too. Keep each person in one file. "
                "If an id only numbers the rows of a file, write `person = false` under it in the schema."
            )
    if copies := overlap(train, test):
        raise InputError(f"{copies} of the {len(test)} held-out records are in --data too. Keep each in one only.")


def refuse_private_test(training: Sequence[Records], test: Records) -> None:
    """Refuses a coordinator's test set that holds the sites' records, since its scores are published without noise."""
    train = Joined(training)
    shared = overlap(train, test)
    train_ids = train.ids()
    for column, ids in test.ids().items():
        if column == PERSON and column in train_ids:
            shared = max(shared, int(torch.isin(ids, train_ids[column]).sum()))
        elif column in train_ids:  # files may each number their rows from 1, so the content must match too
            known = set(zip(train_ids[column].tolist(), _content_digests(train), strict=True))
            same = sum(row in known for row in zip(ids.tolist(), _content_digests(test), strict=True) if row[0])
            shared = max(shared, same if 2 * same > len(test) else 0)
    if shared:
        raise InputError(
            f"{shared} of the {len(test)} records of --test are in --data too, or are of people who are. Scores on "
            "--test are published without noise, so give it other records, or set data.holdout = 0.2 in its place."
        )


def overlap(first: Records, second: Records) -> int:
    """Counts the records of `second` that are also in `first`. Returns 0 if chance explains them."""
    first_digests, second_digests = _content_digests(first), _content_digests(second)
    in_first, in_second = Counter(first_digests), Counter(second_digests)
    # Where records have few values, some are alike by chance: about as many as are within the first.
    by_chance = 1 - sum(count == 1 for count in in_first.values()) / in_first.total()
    expected = by_chance * in_second.total()
    copies = sum(count for digest, count in in_second.items() if digest in in_first)
    is_long = in_second.total() - max(in_second.values()) >= LONG_EXCERPT
    is_excerpt = is_long and b"".join(second_digests) in b"".join(first_digests)
    is_evident = in_first == in_second or is_excerpt or copies > expected + 4 * (expected + 0.5) ** 0.5
    return copies if is_evident or _is_sample(in_first, in_second) else 0


def _is_sample(whole: Counter[bytes], part: Counter[bytes]) -> bool:
    """Tests whether no record is commoner in `part` than in `whole`, where some would be in independent draws."""
    if not part <= whole:
        return False
    from scipy.stats import binom  # slow to import

    together = torch.tensor([count + part[record] for record, count in whole.items()]).numpy()
    share = part.total() / (part.total() + whole.total())
    # Records that occur once would be in `part` only by chance, and are judged by their copies.
    repeated = together[together > 2]
    return bool(binom.logcdf(repeated // 2, repeated, share).sum() < math.log(1e-8))


def _content_digests(records: Records) -> list[bytes]:
    """Returns a digest of each record that does not depend on the types its numbers are stored in."""
    return [digest for batch in in_order(records) for digest in batch_digests(batch.map(Tensor.float))]
