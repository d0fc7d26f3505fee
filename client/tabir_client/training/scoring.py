"""The final model's scores on a site's own held-out records: exact for its operator, and noised for the federation."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tabir_client.training.clipping import forgetting
from tabir_core.data.records import Records, in_order
from tabir_core.data.units import Units
from tabir_core.errors import InputError
from tabir_core.models.chains import is_stock_chain
from tabir_core.models.learner import Learner
from tabir_core.models.scorecard import Scorecard
from tabir_core.privacy.gate import Gate
from tabir_core.storage import write_file
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, raw_bytes, unpack

log = logging.getLogger(__name__)

OWN_SCORES = "own-scores.json"
CHUNK = 64


class Scoring(SiteTask):
    keeps_state = False

    def __init__(self, records: Records, learner: Learner, scorecard: Scorecard) -> None:
        self._records, self._learner, self._scorecard = records, learner, scorecard
        self._units = Units(records, by_person=scorecard.private)
        self.rows, self._is_stock = len(self._units), is_stock_chain(learner.module)

    def releases(self, public_rows: int) -> tuple[float, int]:
        return 1.0, 1

    def contribute(
        self, broadcast: Mapping[str, Tensor], state: Tensors | None, round_number: int, gate: Gate | None
    ) -> tuple[Tensors, Tensors]:
        sums = self._sums(broadcast, self._scorecard, self._units.shares)
        return gate.release(sums, self._scorecard.sensitivity) if gate else sums, Tensors()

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


def refuse_overlap(training: Records, held_out: Records) -> None:
    """Each set has a budget of its own, so a record or a person in both would be charged twice without its showing."""
    ours, theirs = training.people(), held_out.people()
    if ours is not None and theirs is not None and (both := int(torch.isin(theirs.unique(), ours).sum())):
        raise InputError(f"{both} of the people in the held-out records are in --data too. Keep each person in one.")
    seen, wanted = _fingerprints(training), _fingerprints(held_out)
    # Where records have few values, some are alike by chance: about as many as are within the training set.
    by_chance = 1 - sum(count == 1 for count in seen.values()) / len(training)
    copies = sum(count for fingerprint, count in wanted.items() if fingerprint in seen)
    if copies > (expected := by_chance * len(held_out)) + 4 * (expected + 0.5) ** 0.5:
        raise InputError(f"{copies} of the {len(held_out)} held-out records are in --data too. Keep each in one only.")


def _fingerprints(records: Records) -> Counter[bytes]:
    found = Counter[bytes]()
    for batch in in_order(records):
        for parts in zip(*tree_leaves(batch.inputs), batch.targets, strict=True):
            found[hashlib.sha256(b"".join(raw_bytes(part.float()) for part in parts)).digest()] += 1
    return found
