"""Runs a function on batches, so that adding a record leaves every other record's result the same to the last bit.

Kernels round differently for another size of batch, and for another place in it. A coordinator's weights could
amplify that. So all passes have one size, and a record's place follows from its own hash.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from tabir_core.seeds import seeded_torch


def in_fixed_places(function: Callable[[Tensor], Tensor], rows: Tensor, size: int, device: torch.device) -> Tensor:
    """Returns `function` of each of `rows`, which are on the CPU, from passes of `size` rows on `device`."""
    keys = [hashlib.sha256(row).digest() for row in rows.contiguous().numpy()]
    positions = {key: position for position, key in enumerate(keys)}  # equal rows are computed once
    queues: list[list[bytes]] = [[] for _ in range(size)]
    for key in positions:
        queues[int.from_bytes(key) % size].append(key)
    results: dict[bytes, Tensor] = {}
    for turn in range(max(map(len, queues))):
        taken = {place: queue[turn] for place, queue in enumerate(queues) if turn < len(queue)}
        filler = next(iter(taken.values()))
        batch = rows[[positions[taken.get(place, filler)] for place in range(size)]]
        with seeded_torch(0, device):  # or what a record draws would follow from how many passes came before
            found = function(batch.to(device)).cpu()
        results |= {key: found[place].clone() for place, key in taken.items()}
    return torch.stack([results[key] for key in keys])
