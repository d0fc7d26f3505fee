"""Repeatable randomness, for what is public: initial weights, cohorts, splits, shuffling. Never noise or keys."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*path: int | str) -> int:
    """Derives a seed from a path such as (job seed, "shuffle", round, site), independently of any earlier draws."""
    return int.from_bytes(hashlib.sha256(repr(path).encode()).digest()[:8]) >> 1


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's global generators, which layers and users' code draw from, and restores them afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
