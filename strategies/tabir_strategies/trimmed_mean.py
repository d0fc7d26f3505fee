"""The coordinate-wise trimmed mean (Yin et al., 2018): each weight's most extreme updates are left out."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from tabir_core.tensors import Tensors
from tabir_strategies.strategy import Aggregate, Strategy, Vectors


@dataclass
class TrimmedMean(Strategy):
    """Moves each weight by the unweighted mean of the sites' updates to it, without the largest and the smallest.

    Attributes:
        trim: The share of the sites that is cut from each end, rounded up. At least one site always remains.
    """

    trim: Annotated[float, Field(ge=0, le=0.5)] = 0.2

    needs_single_updates = True
    is_robust = True

    def apply(self, weights: Tensors, state: Vectors, aggregate: Aggregate) -> tuple[Tensors, Vectors]:
        # Row counts play no part, since a site can claim any.
        updates = [own["delta"] for _, own in aggregate.singles.values()]
        cut = min(math.ceil(self.trim * len(updates) - 1e-9), (len(updates) - 1) // 2)
        ordered = Tensors({name: torch.stack([update[name] for update in updates]).sort(0).values for name in weights})
        return weights + ordered.map(lambda each: each[cut : len(each) - cut].mean(0)), state
