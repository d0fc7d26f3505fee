"""Laplace noise, from OpenDP's exact sampler. A guarantee with no delta leaves no room for a sampler's rounding."""

import torch
from torch import Tensor


def with_laplace_noise(values: Tensor, scale: float) -> Tensor:
    """Returns a vector of values, each with independent Laplace noise of this scale added."""
    from opendp import domains, measurements, metrics, mod  # slow to import, and seldom needed

    mod.enable_features("contrib")
    vectors = domains.vector_domain(domains.atom_domain(T=float, nan=False))
    noised = measurements.make_laplace(vectors, metrics.l1_distance(T=float), scale)(values.tolist())
    return torch.tensor(noised, dtype=values.dtype, device=values.device)
