"""Turns correct guesses about canaries into a lower bound on epsilon (Steinke, Nasr and Jagielski, 2023)."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from tabir_audit.findings import Figures
from tabir_audit.rates import Scores

# The shares of the canaries that are guessed to be in, and to be out. The attacker abstains on the rest.
GUESSES = ((1 / 128, 0), (1 / 16, 0), (1 / 4, 0), (1 / 64, 1 / 64), (1 / 8, 1 / 8), (0.45, 0.45))
ERROR = 0.05


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """Returns an upper bound on the chance of so many right guesses against an (epsilon, delta)-DP algorithm."""
    best = stats.binom(guesses, special.expit(epsilon))
    short = np.arange(1, right + 1)
    alpha = (best.pmf(right - short).cumsum() / short).max(initial=0)
    return float(best.sf(right - 1) + 2 * canaries * delta * alpha)


def least_epsilon(canaries: int, guesses: int, right: int, delta: float, error: float) -> float:
    """Returns the lower bound on epsilon that `right` correct guesses give, at confidence 1 - `error`."""

    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - error

    return 0.0 if excess(0) >= 0 else float(optimize.bisect(excess, 0, 30, xtol=1e-4))


def best_bound(scores: Scores, is_in: NDArray[np.bool_], delta: float) -> Figures:
    """Returns the best lower bound on epsilon over `GUESSES`, with a Bonferroni correction for trying them all."""
    ranked = is_in[np.argsort(-scores)]
    count = len(scores)

    def bound(share_in: float, share_out: float) -> Figures:
        top, bottom = int(count * share_in), int(count * share_out)
        right = int(ranked[:top].sum() + (~ranked[count - bottom :]).sum())
        epsilon = least_epsilon(count, top + bottom, right, delta, ERROR / len(GUESSES))
        return {"epsilon_lower_bound": epsilon, "guesses": top + bottom, "right": right}

    return max((bound(*shares) for shares in GUESSES), key=lambda figures: tuple(figures.values()))
