"""Compares guesses with the true records, and with what could be guessed without the update."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tabir_audit.spaces.space import Space

# The chance, roughly, that any of an attack's guesses counts as rebuilt by luck.
FALSE_ALARMS = 0.002
NEIGHBOURS = 64


@dataclass(frozen=True)
class Score:
    guesses: Tensor
    # For each guess: its true record's position, that record, the baseline's guess of it, and whether it is rebuilt.
    positions: Tensor
    matches: Tensor
    baseline: Tensor
    rebuilt: Tensor
    figures: dict[str, float]
    baseline_figures: dict[str, float]

    @property
    def leaks(self) -> bool:
        return bool(self.rebuilt.any())


def score(space: Space, guesses: Tensor, truth: Tensor, people: Tensor | None = None) -> Score:
    """Guesses come in no order, so each is paired with a true record by the best assignment."""
    errors = space.errors(guesses, truth) + space.grain
    rows, positions = map(torch.from_numpy, linear_sum_assignment(errors.log().numpy()))
    rows, positions = rows[order := positions.argsort()], positions[order]
    guesses, matches = guesses[rows], truth[positions]
    others = [_others(space, truth, int(position), people) for position in positions]
    baseline = torch.stack([_baseline(space, *pair) for pair in zip(matches, others, strict=True)])
    share = errors[rows, positions] / (space.errors(baseline, matches).diagonal() + space.grain)
    luck = torch.tensor([space.luck(*each) for each in zip(guesses, matches, others, strict=True)]) * len(truth)
    # In d dimensions a guess falls within a share t of some squared distance by a chance of t^(d/2).
    rebuilt = (share <= 0.5) & (luck.minimum(share ** (space.size / 2)) * len(guesses) <= FALSE_ALARMS)
    figures = space.figures(guesses, matches, truth) | {"rebuilt": int(rebuilt.sum()), "guesses": len(guesses)}
    return Score(guesses, positions, matches, baseline, rebuilt, figures, space.figures(baseline, matches, truth))


def _others(space: Space, truth: Tensor, position: int, people: Tensor | None) -> Tensor:
    """The nearest records, in order, that are neither copies of this one nor its person's."""
    errors, nearest = space.errors(truth[position, None], truth)[0].sort()
    is_other = (errors >= space.grain) & (True if people is None else people[nearest] != people[position])
    return truth[nearest[is_other][:NEIGHBOURS]]


def _baseline(space: Space, record: Tensor, others: Tensor) -> Tensor:
    """The best guess of someone who sees no update, but knows everyone else's records.

    An update shows what records are like in general, as it is meant to. Only what is one record's own is a leak.
    """
    blends = [space.blend(others[: 2**power])[None] for power in range(7) if 2**power < 2 * len(others)]
    candidates = torch.cat([space.blind_guesses(record).to(record.dtype), *blends])
    return candidates[space.errors(record[None], candidates)[0].argmin()]
