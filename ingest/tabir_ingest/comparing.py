"""Whether two sets of records are the same, or have some in common."""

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
    """Of the records in their order. It can confirm a guess at them, so it is as private as they are."""
    digest = xxhash.xxh3_128()
    with seeded_torch(0):  # a loader may augment at random
        for batch in in_order(records):
            for part in (*tree_leaves(batch.inputs), batch.targets):
                digest.update(raw_bytes(part))
    return digest.hexdigest()


def refuse_overlap(training: Sequence[Records], held_out: Sequence[Records]) -> None:
    """Refuses held-out records that their ids, or more copies than chance explains, show to be training records."""
    ours, theirs = Joined(training), Joined(held_out)
    our_ids = ours.ids()
    for column, ids in theirs.ids().items():
        if column in our_ids and (both := int(torch.isin(ids[ids != 0].unique(), our_ids[column]).sum())):
            raise InputError(
                f"{both} of the held-out records' ids are in --data too. Keep each person in one file. "
                "If an id only numbers the rows of a file, write `person = false` under it in the schema."
            )
    if copies := overlap(ours, theirs):
        raise InputError(f"{copies} of the {len(theirs)} held-out records are in --data too. Keep each in one only.")


def refuse_private_test(training: Sequence[Records], test: Records) -> None:
    """Refuses a coordinator's test set that holds the sites' records, since its scores are published without noise."""
    ours = Joined(training)
    shared, our_ids = overlap(ours, test), ours.ids()
    for column, ids in test.ids().items():
        if column == PERSON and column in our_ids:
            shared = max(shared, int(torch.isin(ids, our_ids[column]).sum()))
        elif column in our_ids:  # files may each number their rows from 1, so the content must match too
            known = set(zip(our_ids[column].tolist(), _contents(ours), strict=True))
            same = sum(row in known for row in zip(ids.tolist(), _contents(test), strict=True) if row[0])
            shared = max(shared, same if 2 * same > len(test) else 0)
    if shared:
        raise InputError(
            f"{shared} of the {len(test)} records of --test are in --data too, or are of people who are. Scores on "
            "--test are published without noise, so give it other records, or set data.holdout = 0.2 in its place."
        )


def overlap(first: Records, second: Records) -> int:
    """How many of the second's records are among the first's; or 0, if chance explains them."""
    ours, theirs = _contents(first), _contents(second)
    seen, wanted = Counter(ours), Counter(theirs)
    # Where records have few values, some are alike by chance: about as many as are within the first.
    by_chance = 1 - sum(count == 1 for count in seen.values()) / seen.total()
    copies, expected = sum(count for one, count in wanted.items() if one in seen), by_chance * wanted.total()
    is_excerpt = wanted.total() - max(wanted.values()) >= LONG_EXCERPT and b"".join(theirs) in b"".join(ours)
    is_evident = seen == wanted or is_excerpt or copies > expected + 4 * (expected + 0.5) ** 0.5
    return copies if is_evident or _is_sample(seen, wanted) else 0


def _is_sample(whole: Counter[bytes], part: Counter[bytes]) -> bool:
    """Whether no record is commoner in `part` than in `whole`, where some would be if the two were drawn apart."""
    if not part <= whole:
        return False
    from scipy.stats import binom  # slow to import

    together = torch.tensor([count + part[record] for record, count in whole.items()]).numpy()
    share = part.total() / (part.total() + whole.total())
    # Records that occur once would be in `part` only by chance, and are judged by their copies.
    repeated = together[together > 2]
    return bool(binom.logcdf(repeated // 2, repeated, share).sum() < math.log(1e-8))


def _contents(records: Records) -> list[bytes]:
    """A digest of each record, whatever types its numbers are stored in."""
    return [digest for batch in in_order(records) for digest in batch_digests(batch.map(Tensor.float))]
