"""The one way by which anything computed from records may leave a private site."""

import math

import torch
from torch import Tensor

from tabir_core.errors import BudgetError
from tabir_core.privacy.accounting import Event
from tabir_core.privacy.randomness import SecureRandom
from tabir_core.tensors import Tensors

# Noised values are multiples of a power of two about this far below the noise's standard deviation.
GRID_BITS = 12
NOISE_BLOCK = 1 << 16


class Gate:
    """The Poisson-subsampled Gaussian mechanism, for as many steps as the ledger allowed.

    The site charges its ledger with `used` before it sends anything.
    """

    def __init__(self, allowance: Event, public_rows: int) -> None:
        self._allowance = allowance
        self._random = SecureRandom()
        self._steps = 0
        self._sample_is_fresh = False
        self.public_rows = public_rows

    @property
    def used(self) -> Event:
        return Event(self._allowance.noise_multiplier, self._allowance.sample_rate, self._steps)

    @property
    def expected_sample_size(self) -> float:
        """What to divide a sum by. The size that a sample really had is private."""
        return self._allowance.sample_rate * self.public_rows

    def sample(self, rows: int) -> Tensor:
        """The positions of the records that the next release may depend on. There may be none."""
        self._sample_is_fresh = True
        return self._random.poisson(rows, self._allowance.sample_rate)

    def release(self, values: Tensors, sensitivity: float) -> Tensors:
        """Adds noise to `values`, which one record more or less in the sample moves by at most `sensitivity` (L2)."""
        if self._steps >= self._allowance.steps:
            raise BudgetError("The task made more releases than it planned.")
        if not self._sample_is_fresh and self._allowance.sample_rate < 1:
            raise RuntimeError("each release needs a sample of its own")
        self._steps += 1
        self._sample_is_fresh = False
        return values.map(lambda tensor: self._noised(tensor, self._allowance.noise_multiplier * sensitivity))

    def _noised(self, tensor: Tensor, deviation: float) -> Tensor:
        # The lowest bits of a float sum betray what the noise was added to (Mironov, 2012). The grid drops them.
        grid = 2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS)
        noised = tensor.flatten().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        for block in noised.split(NOISE_BLOCK) if tensor.device.type == "cpu" else [noised]:
            noise = self._random.normal(len(block), block.device)
            block.copy_(noise.mul_(deviation).add_(block).div_(grid).round_().mul_(grid))
        return noised.view(tensor.shape)
