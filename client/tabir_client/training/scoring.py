"""The final model's scores on a site's own held-out records: exact for its operator, and noised for the federation."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tabir_client.training.clipping import forgetting
from tabir_core.data.records import Joined, Records, TensorRecords, in_order
from tabir_core.errors import InputError
from tabir_core.models.chains import is_stock_chain
from tabir_core.models.learner import Learner
from tabir_core.models.scorecard import Scorecard
from tabir_core.storage import write_file
from tabir_core.summing import Summing
from tabir_core.tensors import Tensors, raw_bytes, unpack

log = logging.getLogger(__name__)

OWN_SCORES = "own-scores.json"
CHUNK = 64


class Scoring(Summing):
    def __init__(self, records: Records, learner: Learner, scorecard: Scorecard) -> None:
        super().__init__(records, scorecard.sensitivity, private=scorecard.private)
        self._learner, self._scorecard, self._is_stock = learner, scorecard, is_stock_chain(learner.module)

    def sums(self, broadcast: Mapping[str, Tensor], shares: Tensor) -> Tensors:
        return self._sums(broadcast, self._scorecard, shares)

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        exact = Scorecard(self._scorecard.facts, private=False, bound=1.0)
        sums = self._sums(result, exact, torch.ones(len(self._records)).double())
        own = {"format": 1, "rows": len(self._records), "metrics": exact.metrics(sums)}
        own |= {"confusion": sums["confusion"].tolist()} if "confusion" in sums else {}
        write_file(folder / OWN_SCORES, json.dumps(own, indent=2) + "\n", mode=0o600)

    @torch.no_grad()
    def _sums(self, model: Mapping[str, Tensor], scorecard: Scorecard, shares: Tensor) -> Tensors:
        self._learner.write(unpack(model))
        self._learner.module.eval()
        total = scorecard.zeros()
        for positions in torch.arange(len(self._records)).split(CHUNK):
            if answers := [answer for position in positions.split(1) if (answer := self._answer(position))]:
                scored, outputs, targets, losses = (
                    None if part[0] is None else torch.cat(part) for part in zip(*answers, strict=True)
                )
                assert targets is not None and losses is not None
                total = total + scorecard.sums(outputs, targets, losses, shares[scored])
        return total

    def _answer(self, position: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor] | None:
        """Each record goes by itself, so that none can change another's score, whatever the coordinator's weights."""
        learner = self._learner
        try:
            with nullcontext() if self._is_stock else forgetting(learner.module):
                record = learner.prepare(self._records.take(position))
                outputs = learner.predict(record.inputs)
                loss = learner.loss(outputs, record.targets).mean().cpu()
        except Exception as error:  # which must not show that this record exists
            log.warning("Held-out record %d is left out, after %s: %s.", int(position), type(error).__name__, error)
            return None
        return position, outputs.cpu() if isinstance(outputs, Tensor) else None, record.targets.cpu(), loss[None]


def refuse_overlap(training: Sequence[Records], held_out: Sequence[Records]) -> None:
    """Each set has a budget of its own, so a record or a person in both would be charged twice without its showing."""
    ours, theirs = (torch.cat([torch.zeros(0, dtype=torch.int64), *_identities(side)]) for side in (training, held_out))
    if both := int(torch.isin(theirs.unique(), ours).sum()):
        raise InputError(
            f"{both} of the held-out records' ids are in --data too. Keep each person in one file. "
            "If an id only numbers the rows of a file, remove it from the schema."
        )
    seen, wanted = _fingerprints(Joined(training)), _fingerprints(Joined(held_out))
    # Where records have few values, some are alike by chance: about as many as are within the training set.
    by_chance = 1 - sum(count == 1 for count in seen.values()) / seen.total()
    copies, expected = sum(count for one, count in wanted.items() if one in seen), by_chance * wanted.total()
    if seen == wanted or copies > expected + 4 * (expected + 0.5) ** 0.5:
        raise InputError(f"{copies} of the {wanted.total()} held-out records are in --data too. Keep each in one only.")


def _identities(sets: Sequence[Records]) -> list[Tensor]:
    found = (
        records.ids if isinstance(records, TensorRecords) and records.owners is None else records.people()
        for records in sets
    )
    return [own for own in found if own is not None]


def _fingerprints(records: Records) -> Counter[bytes]:
    found = Counter[bytes]()
    for batch in in_order(records):
        for parts in zip(*tree_leaves(batch.inputs), batch.targets, strict=True):
            found[hashlib.sha256(b"".join(raw_bytes(part.float()) for part in parts)).digest()] += 1
    return found
