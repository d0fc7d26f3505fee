"""Randomness that no one can predict or repeat: AES-256 in counter mode, keyed by the operating system."""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

# Words to a block: few enough to stay in the processor's cache.
BLOCK = 1 << 15
_ZEROS = memoryview(bytes(8 * BLOCK))


class Keystream:
    """Uniform 64-bit words. A key must be used for one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        words = np.empty(count + 2, "<u8")  # the cipher wants room for a spare block
        for start in range(0, count, BLOCK):
            self._cipher.update_into(_ZEROS[: 8 * min(BLOCK, count - start)], words[start:].view(np.uint8).data)
        return words[:count]


class SecureRandom:
    def __init__(self) -> None:
        self._stream = Keystream(os.urandom(32))

    def poisson(self, rows: int, rate: float) -> Tensor:
        """The positions of a sample that holds each row independently, with probability at most `rate`."""
        if rate >= 1:
            return torch.arange(rows)
        return torch.from_numpy(np.flatnonzero(self._stream.words(rows) < np.uint64(int(rate * 2**64))))

    def normal(self, count: int, device: torch.device) -> Tensor:
        """Standard normal float64s by Box and Muller. 63 bits for the radius take the tails to 9.4."""
        pairs = (count + 1) // 2
        words = torch.from_numpy(self._stream.words(2 * pairs).view(np.int64)).to(device)
        radius = (words[:pairs] & (2**63 - 1)).double().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
        angle = words[pairs:].double().mul_(math.pi * 2.0**-63)
        return torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)])[:count]
