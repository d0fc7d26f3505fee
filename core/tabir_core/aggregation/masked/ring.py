"""The ring of words modulo 2^64, in which masks are added and cancel exactly."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from tabir_core.aggregation.codec import WORD, decode_words, encode_words
from tabir_core.aggregation.hook import Attempt, AttemptError
from tabir_core.privacy.randomness import BLOCK, SPARE_WORDS, Keystream
from tabir_core.tensors import Layout, Tensors

Words = NDArray[np.uint64]

# After the values come the weight, and words that stay zero unless a mask failed to cancel.
CHECK_WORDS = 3
PIECE = 1 << 20


def word_count(layout: Layout) -> int:
    return sum(spec.size for spec in layout.values()) + 1 + CHECK_WORDS


def encode(contribution: Tensors, weight: int, attempt: Attempt) -> Words:
    """Returns a site's words before masking: its values, its weight, and the check words."""
    words = np.zeros(word_count(attempt.layout), np.uint64)
    encode_words(contribution, weight, attempt, torch.from_numpy(words).view(WORD))
    words[-1 - CHECK_WORDS] = weight
    return words


def decode(total: Words, weight: int, attempt: Attempt) -> Tensors:
    """Returns the weighted mean, given the `weight` that the sum should hold."""
    if total[-CHECK_WORDS:].any() or int(total[-1 - CHECK_WORDS]) != weight:
        raise AttemptError("the masks did not cancel, so a site or a message is faulty")
    return decode_words(torch.from_numpy(total).view(WORD), weight, attempt)


def apply_masks(words: Words, masks: Iterable[tuple[bytes, int]]) -> None:
    """Adds or subtracts, in place, the stream of each (key, sign)."""
    streams = [(Keystream(key), np.add if sign > 0 else np.subtract) for key, sign in masks]
    room = np.empty(min(len(words), BLOCK) + SPARE_WORDS, "<u8")
    for start in range(0, len(words), BLOCK):
        block = words[start : start + BLOCK]
        for stream, apply in streams:
            apply(block, stream.words(len(block), room), out=block)


def pieces(words: Words) -> Tensors:
    """Views of the words as tensors, small enough for the coordinator to add one at a time."""
    return Tensors({str(i): piece for i, piece in enumerate(torch.from_numpy(words.view(np.int64)).split(PIECE))})
