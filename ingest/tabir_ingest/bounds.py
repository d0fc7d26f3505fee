"""Rounds bounds that were read from records outward, since the true extremes are two people's values."""

import math
from decimal import Decimal


def rounded_outward(least: float, most: float, *, is_whole: bool) -> tuple[float, float]:
    """Returns bounds that hold both values, on a grid whose step is about their distance."""
    lowest, highest = Decimal(str(least)), Decimal(str(most))
    span = highest - lowest or abs(highest) or Decimal(1)
    step = Decimal(10) ** span.adjusted()
    step = max(step / 2 if span < 3 * step else step, Decimal(is_whole))
    low = math.floor(lowest / step) * step
    high = max(math.ceil(highest / step) * step, low + step)
    return (math.floor(low), math.ceil(high)) if is_whole else (float(low), float(high))
