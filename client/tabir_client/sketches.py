"""Tells whether two files hold mostly the same records, from bottom-k sketches of their keyed hashes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import xxhash
from pydantic import BaseModel

from tabir_core.data.records import Records
from tabir_core.errors import InputError
from tabir_core.storage import read_file
from tabir_ingest.hashing import keyed_hashes, record_digests

SIZE = 2048
# Where fewer of a file's rows than this share are unique, other people's rows match them by chance.
LEAST_UNIQUE = 0.9
FEWEST_MATCHES = 3
BINARY_SUFFIXES = (".npz", ".parquet", ".xlsx")


class Sketch(BaseModel):
    """A bottom-k sketch of a file's rows.

    Attributes:
        whole: The hash of all rows, which does not depend on their order.
        smallest: The smallest hashes of single rows.
    """

    whole: float
    smallest: list[float]

    @classmethod
    def of(cls, rows: Sequence[bytes], key: bytes) -> Self:
        """Builds a sketch from a digest of each row."""
        whole = float(keyed_hashes([b"".join(sorted(rows))], key))
        unique = [row for row, count in Counter(rows).items() if count == 1]
        if len(unique) < LEAST_UNIQUE * len(rows):
            return cls(whole=whole, smallest=[])
        return cls(whole=whole, smallest=keyed_hashes(unique, key).sort().values[:SIZE].tolist())

    def overlaps(self, other: "Sketch") -> bool:
        """Returns whether at least half of the smaller file is in the larger."""
        if self.whole == other.whole:
            return True
        # Below this, both sketches are complete.
        limit = min(own.smallest[-1] if len(own.smallest) == SIZE else 1.0 for own in (self, other))
        ours, theirs = ({value for value in own.smallest if value <= limit} for own in (self, other))
        return len(ours & theirs) >= max(FEWEST_MATCHES, min(len(ours), len(theirs)) / 2)


def sketches_of(data: Path, records: Records, key: bytes, *, is_table: bool) -> dict[str, Sketch]:
    """Returns a file's sketches by kind: "records", and for a table also "lines".

    The first is of the records as a job reads them, so it survives saving the file anew. The second is of the table's
    raw lines.
    """
    found = {}
    with suppress(InputError):  # a dataset that is never the same twice is known by its path alone
        found["records"] = Sketch.of(identified_digests(records), key)
    if is_table:
        content = read_file(data)
        lines = [content] if data.suffix.lower() in BINARY_SUFFIXES else content.splitlines()[1:]
        found["lines"] = Sketch.of([xxhash.xxh3_128_digest(line) for line in lines if line.strip()], key)
    return found


def identified_digests(records: Records) -> list[bytes]:
    """Returns a digest of each record, followed by its id if it has one."""
    digests, ids = record_digests(records), next(iter(records.ids().values()), None)
    if ids is None:
        return digests
    return [digest + number.to_bytes(8) for digest, number in zip(digests, ids.tolist(), strict=True)]
