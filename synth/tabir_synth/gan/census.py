"""Which classes there are, and how common each is. Under DP that too is a release."""

import math

import torch
from torch import Tensor

from tabir_core.data.units import Units
from tabir_core.privacy.gate import Gate
from tabir_core.tensors import Tensors
from tabir_synth.gan.reading import MOST_CLASSES

# Deviations of the noise that a class must stand above. One that has no images does so once in 50 million times.
THRESHOLD = 5.5


def exact_counts(labels: Tensor) -> Tensor:
    return labels.bincount(minlength=MOST_CLASSES).double()


def noisy_counts(labels: Tensor, units: Units, gate: Gate, steps: int) -> Tensor:
    """Summed over `steps` samples, with zero for the classes that the noise hides. A unit adds one to each sample."""
    counts = torch.zeros(MOST_CLASSES, dtype=torch.float64)
    for _ in range(steps):
        positions, shares = units.records_of(gate.sample(len(units)))
        sampled = labels[positions].bincount(shares, minlength=MOST_CLASSES).double()
        counts += gate.release(Tensors(counts=sampled), sensitivity=1.0)["counts"]
    return counts * (counts > THRESHOLD * gate.used.noise_multiplier * math.sqrt(steps))
