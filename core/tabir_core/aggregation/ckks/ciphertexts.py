"""The wire format of CKKS ciphertexts: bare residues, of a size that the job fixes.

Any residues within range are a ciphertext, and their sum modulo each prime is the sum of the ciphertexts. So nothing
that a peer sends is decompressed or parsed, and the coordinator needs neither a key nor TenSEAL.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tabir_core.errors import ProtocolError
from tabir_core.tensors import Layout, Spec, Tensors

DEGREE = 8192
PRIMES = (0xFFFFFFFFFFD8001, 0xFFFFFFFFFFE8001)
# Two polynomials, each modulo each prime.
SHAPE = (2, len(PRIMES), DEGREE)
BYTES = 8 * math.prod(SHAPE)
# To a tensor: few enough for the coordinator to read one at a time.
PIECE = 16

_MODULI = torch.tensor(PRIMES)[:, None]


def layout(count: int) -> Layout:
    """Returns the layout of `count` ciphertexts, grouped into tensors of at most PIECE each."""
    return {str(at): Spec((min(PIECE, count - at), *SHAPE), torch.int64) for at in range(0, count, PIECE)}


def zeros(count: int) -> Tensors:
    return Tensors({name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in layout(count).items()})


def each(pieces: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns a view of each ciphertext, in order."""
    return [ciphertext for name in sorted(pieces, key=int) for ciphertext in pieces[name]]


def check(pieces: Mapping[str, Tensor], count: int) -> None:
    """Raises ProtocolError unless the tensors are exactly `count` ciphertexts, with all residues in range."""
    if pieces.keys() != (expected := layout(count)).keys():
        raise ProtocolError("the ciphertexts are not as many as this job has")
    for name, piece in pieces.items():
        if Spec(tuple(piece.shape), piece.dtype) != expected[name]:
            raise ProtocolError("the ciphertexts are not of this job's size")
        if piece.min() < 0 or (piece >= _MODULI).any():
            raise ProtocolError("a ciphertext holds a number outside its modulus")


def add(total: Tensor, other: Tensor) -> Tensor:
    """Adds the ciphertexts `other` to `total` in place, and returns `total`."""
    return total.add_(other).remainder_(_MODULI)
