"""How to train. Under DP every choice follows from public figures: the row count, the steps and the noise."""

from dataclasses import dataclass
from typing import Self

STEPS, PRIVATE_BATCH, BATCH = 6000, 512, 128
# Of the steps under DP, the share that is spent on counting the classes.
COUNTING = 0.04
LEAST_DETAIL, MOST_DETAIL = 5, 32


@dataclass(frozen=True)
class Recipe:
    # Cosine waves along each side.
    detail: int = MOST_DETAIL
    batch: int = BATCH
    width: int = 256
    # Of the discriminator, for each of the generator's.
    turns: int = 1
    discriminator_rate: float = 2e-3
    generator_rate: float = 1e-3
    # It makes the discriminator forget old noise.
    weight_decay: float = 0.1

    @classmethod
    def under_noise(cls, expected_batch: float, noise_multiplier: float) -> Self:
        """The more noise for each image in a step, the less detail."""
        detail = round(3 * (expected_batch / noise_multiplier) ** 0.25)
        detail = min(max(detail, LEAST_DETAIL), MOST_DETAIL)
        return cls(detail, PRIVATE_BATCH, width=128, turns=2, discriminator_rate=5e-3, weight_decay=0.5)
