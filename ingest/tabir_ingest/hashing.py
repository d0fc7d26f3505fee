"""Hashes records with a key. Each hash depends on its own record alone, so adding or removing one changes no other."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tabir_core.data.records import PERSON, Batch, Records, Subset, in_order
from tabir_core.errors import InputError
from tabir_core.seeds import seeded_torch


def unit_hashes(records: Records, key: bytes, id_column: str | None = None) -> Tensor:
    """Hashes each record to a uniform number from 0 to 1: by its person, its id in `id_column`, or else its content.

    The records of one person get the same number. Copies of one record get different ones.
    """
    ids = records.ids().get(id_column or PERSON)
    items = [b""] * len(records) if ids is None else [number.to_bytes(8) if number else b"" for number in ids.tolist()]
    if without_id := [position for position, item in enumerate(items) if not item]:
        contents = numbered(record_digests(Subset(records, torch.tensor(without_id))))
        for position, content in zip(without_id, contents, strict=True):
            items[position] = content
    return keyed_hashes(items, key)


def keyed_hashes(items: Iterable[bytes], key: bytes) -> Tensor:
    """Hashes each item to a uniform float64 from 0 to 1."""
    digests = b"".join(hashlib.blake2b(item, key=key, digest_size=8).digest() for item in items)
    return torch.from_numpy((np.frombuffer(digests, "<u8") >> 11) * 2.0**-53)


def numbered(digests: Iterable[bytes]) -> Iterator[bytes]:
    """Appends a count to each digest, to tell copies apart. Whichever copy is removed, only the last number goes."""
    seen = Counter[bytes]()
    for digest in digests:
        seen[digest] += 1
        yield digest + seen[digest].to_bytes(8)


def record_digests(records: Records) -> list[bytes]:
    """Returns a digest of each record's content. It can confirm a guess, so it is as private as the record."""
    if not len(records):
        return []
    if is_repeatable(records):
        return [digest for batch in in_order(records) for digest in batch_digests(batch)]
    first, again = (_seeded_digests(records, min(len(records), 32)) for _ in range(2))
    if first != again:
        raise InputError(
            "The dataset changes a record at random each time that it is read, so Tabir cannot divide its records "
            "privately. Move the random part to data.augment, or give each site and its held-out records separately."
        )
    return _seeded_digests(records, len(records))


def is_repeatable(records: Records) -> bool:
    """Tests whether two reads of the first records agree, which they do not if the dataset augments them."""
    first = torch.arange(min(len(records), 256))
    return batch_digests(records.take(first)) == batch_digests(records.take(first))


def _seeded_digests(records: Records, count: int) -> list[bytes]:
    """Digests the first `count` records, each read with the same seed, for a dataset that uses torch's generator."""
    digests = []
    for position in torch.arange(count).split(1):
        with seeded_torch(0):
            digests += batch_digests(records.take(position))
    return digests


def batch_digests(batch: Batch) -> list[bytes]:
    """Returns a digest of the bytes of each record's inputs and target."""
    parts = [part.detach().cpu().reshape(len(batch), -1) for part in (*tree_leaves(batch.inputs), batch.targets)]
    rows = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1).numpy()
    return [xxhash.xxh3_128_digest(row) for row in rows]
