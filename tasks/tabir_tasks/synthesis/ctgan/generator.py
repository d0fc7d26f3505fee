"""Draws rows from a trained CTGAN."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabir_core.data.schema import Schema
from tabir_core.tensors import unpack
from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.conditions import Condition, all_hold
from tabir_tasks.synthesis.ctgan.modes import Modes
from tabir_tasks.synthesis.ctgan.networks import NOISE, Forger
from tabir_tasks.synthesis.generator import Generator


class Ctgan(Generator):
    """A trained CTGAN: each column's modes, and the generator network."""

    method = "ctgan"

    def __init__(self, schema: Schema, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(schema, tensors)
        groups = unpack(tensors)
        self._modes = [
            Modes(**{name: tensor.numpy() for name, tensor in groups[f"modes {at}"].items()})
            for at in range(len(self.lattices))
        ]
        with torch.device("meta"):
            self._forger = Forger(list(map(len, self._modes)), sum(each.is_ordered for each in self.lattices))
        self._forger.eval().load_state_dict(groups["forger"], assign=True)

    @torch.no_grad()
    def propose(self, rows: int, conditions: Sequence[Condition], rng: np.random.Generator) -> Floats:
        """Draws rows, each conditioned on one column's mode, and drops those that miss a condition.

        The mode is chosen by its frequency in the real data.
        """
        chances, sizes = self._chances(conditions), self._forger.sizes
        given = rng.choice(len(chances), rows, p=chances / chances.sum())
        condition = torch.zeros(rows, len(chances)).scatter_(1, torch.from_numpy(given)[:, None], 1.0)
        log_probabilities, offsets = self._forger(
            torch.from_numpy(rng.standard_normal((rows, NOISE), np.float32)), condition
        )
        positions, offset_rows, is_kept = np.empty((rows, len(sizes))), iter(offsets.numpy()), np.ones(rows, bool)
        for at, (lattice, logits) in enumerate(zip(self.lattices, log_probabilities, strict=True)):
            own = given - sum(sizes[:at])
            drawn = (logits.numpy() + rng.gumbel(size=logits.shape)).argmax(0)
            modes = np.where((own >= 0) & (own < sizes[at]), own, drawn)
            offset = next(offset_rows) if lattice.is_ordered else np.zeros(rows)
            positions[:, at] = self._modes[at].decode(lattice, modes, offset)
            is_kept &= all_hold(conditions, at, positions[:, at])
        return positions[is_kept]

    def _chances(self, conditions: Sequence[Condition]) -> Floats:
        """Returns each mode's weight for being the one that a row is conditioned on.

        Under conditions, only the modes that can meet them in the most selective column have any.
        """
        weights = [modes.weights for modes in self._modes]
        possible = [own * self._can_meet(conditions, at) for at, own in enumerate(weights)]
        narrowest = int(np.argmin([own.sum() for own in possible]))
        if not conditions or not possible[narrowest].any():
            return np.concatenate(weights)
        return np.concatenate([own * (at == narrowest) for at, own in enumerate(possible)])

    def _can_meet(self, conditions: Sequence[Condition], column: int) -> NDArray[np.bool_]:
        """Returns, for each of the column's modes, whether any of its values meets the conditions.

        A condition changes only at its edges, so it is enough to try those and the mode's lowest value.
        """
        modes, lattice = self._modes[column], self.lattices[column]
        low, high = (modes.decode(lattice, np.arange(len(modes)), np.full(len(modes), end)) for end in (-1.0, 1.0))
        edges = [edge for condition in conditions if condition.column == column for edge in condition.edges]
        tried = [low, *(np.clip(edge, low, high) for edge in edges)]
        return np.asarray(np.any([all_hold(conditions, column, positions) for positions in tried], axis=0))
