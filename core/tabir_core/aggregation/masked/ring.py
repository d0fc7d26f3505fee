"""Contributions as fixed-point words modulo 2^64, where masks are added and cancel exactly.

A site encodes its values times its share of the cohort's weight. The shares add up to at most one, so the sum of
values within a tensor's bound is within that bound too, however many sites there are and however they are weighted.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from tabir_core.aggregation.hook import Attempt, AttemptError
from tabir_core.errors import UnfitError
from tabir_core.privacy.randomness import BLOCK, SPARE_WORDS, Keystream
from tabir_core.tensors import Layout, Spec, Tensors, largest_magnitude

Words = NDArray[np.uint64]

# Of the 64, one is the sign and one is room for every site's rounding.
VALUE_BITS = 62
# After the values come the weight, and words that stay zero unless a mask failed to cancel.
CHECK_WORDS = 3
PIECE = 1 << 20


def word_count(layout: Layout) -> int:
    return sum(spec.size for spec in layout.values()) + 1 + CHECK_WORDS


def check_fit(contribution: Tensors, layout: Layout) -> None:
    for name, spec in layout.items():
        if not (largest := largest_magnitude(contribution[name])) <= spec.bound:
            raise UnfitError(
                f"{name} reaches {largest:.3g}, but masked aggregation carries at most {spec.bound:.3g}. "
                "Lower the learning rate, or scale the data."
            )


def encode(contribution: Tensors, weight: int, attempt: Attempt) -> Words:
    words = np.zeros(word_count(attempt.layout), np.int64)
    for name, spec, part in _parts(words, attempt.layout):
        factor = _scale(spec) * ((weight if attempt.weighted else 1) / _whole(attempt))
        for target, values in zip(part.split(BLOCK), contribution[name].flatten().split(BLOCK), strict=True):
            target.copy_(values.to(torch.float64, copy=True).mul_(factor).round_())
    words[-1 - CHECK_WORDS] = weight
    return words.view(np.uint64)


def decode(total: Words, weight: int, attempt: Attempt) -> Tensors:
    """The weighted mean, given the `weight` that the sum should hold."""
    if total[-CHECK_WORDS:].any() or int(total[-1 - CHECK_WORDS]) != weight:
        raise AttemptError("the masks did not cancel, so a site or a message is faulty")
    mean = Tensors()
    for name, spec, part in _parts(total.view(np.int64), attempt.layout):
        factor = _whole(attempt) / weight / _scale(spec)
        mean[name] = torch.empty(spec.shape, dtype=spec.dtype)
        for target, values in zip(mean[name].view(-1).split(BLOCK), part.split(BLOCK), strict=True):
            target.copy_(values.double().mul_(factor))
    return mean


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


def _whole(attempt: Attempt) -> int:
    """What the sites' shares are shares of. Unweighted values are scaled by a power of two, and so add up exactly."""
    return attempt.cohort_weight if attempt.weighted else 1 << (len(attempt.cohort) - 1).bit_length()


def _scale(spec: Spec) -> float:
    return 2.0 ** (VALUE_BITS - math.ceil(math.log2(spec.bound)))


def _parts(words: NDArray[np.int64], layout: Layout) -> Iterator[tuple[str, Spec, torch.Tensor]]:
    start = 0
    for name, spec in sorted(layout.items()):
        yield name, spec, torch.from_numpy(words[start : start + spec.size])
        start += spec.size
