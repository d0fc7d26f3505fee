"""The coordinate-wise median (Yin et al., 2018), which fewer than half of the sites cannot move far."""

from tabir_strategies.trimmed_mean import TrimmedMean


class Median(TrimmedMean):
    """Moves each weight by the median of the sites' updates to it. It has no options."""

    def __init__(self) -> None:
        super().__init__(trim=0.5)
