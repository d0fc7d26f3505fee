"""Holds a record's text in its row of numbers, so that splitting, hashing and batching treat it like any record."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Text past this many bytes is cut off. That is about 350 tokens of English.
MOST_BYTES = 1536
# A float64 holds this many bytes exactly.
BYTES_A_NUMBER = 6
COLUMNS = MOST_BYTES // BYTES_A_NUMBER


def pack_texts(texts: Sequence[str]) -> Tensor:
    """Returns a row of `COLUMNS` numbers for each text."""
    padded = b"".join(text.encode(errors="replace")[:MOST_BYTES].ljust(MOST_BYTES, b"\0") for text in texts)
    words = np.zeros((len(texts), COLUMNS, 8), np.uint8)
    words[..., :BYTES_A_NUMBER] = np.frombuffer(padded, np.uint8).reshape(len(texts), COLUMNS, BYTES_A_NUMBER)
    return torch.from_numpy(words.view("<i8")[..., 0].astype(np.float64))


def unpack_texts(rows: Tensor) -> list[str]:
    words = rows.numpy(force=True).astype("<i8")[..., None].view(np.uint8)[..., :BYTES_A_NUMBER]
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in words]
