"""Shamir's sharing of 256-bit secrets: any `threshold` shares give the secret, and fewer say nothing about it."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

PRIME = 2**256 + 297
SECRET_BYTES, SHARE_BYTES = 32, 33


def split(secret: bytes, threshold: int, points: Iterable[int]) -> dict[int, bytes]:
    """Splits a secret into one share for each of `points`, which must be distinct and above zero."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]

    def evaluate(x: int) -> int:
        y = 0
        for coefficient in coefficients:
            y = (y * x + coefficient) % PRIME
        return y

    return {x: evaluate(x).to_bytes(SHARE_BYTES) for x in points}


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Reconstructs a secret from its shares. Wrong or too few shares give a wrong secret, not an error."""
    points = tuple(shares)
    secret = sum(weight * int.from_bytes(shares[x]) for x, weight in zip(points, _lagrange(points), strict=True))
    return (secret % PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(maxsize=8)
def _lagrange(points: tuple[int, ...]) -> list[int]:
    """Returns the Lagrange weights that interpolate a polynomial at zero."""
    return [
        math.prod(p for p in points if p != x) * pow(math.prod(p - x for p in points if p != x), -1, PRIME) % PRIME
        for x in points
    ]
