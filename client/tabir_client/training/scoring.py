"""The final model's scores on a site's own held-out records: exact for its operator, and noised for the federation."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tabir_client.training.clipping import forgetting
from tabir_core.data.records import Records, in_order
from tabir_core.data.units import Units
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner
from tabir_core.models.scorecard import Scorecard
from tabir_core.privacy.gate import Gate
from tabir_core.storage import write_file
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, raw_bytes, unpack

log = logging.getLogger(__name__)

OWN_SCORES = "own-scores.json"


class Scoring(SiteTask):
    keeps_state = False

    def __init__(self, records: Records, learner: Learner, scorecard: Scorecard) -> None:
        self._records, self._learner, self._scorecard = records, learner, scorecard
        self._units = Units(records, by_person=scorecard.private)
        self.rows = len(self._units)

    def releases(self, public_rows: int) -> tuple[float, int]:
        return 1.0, 1

    def contribute(
        self, broadcast: Mapping[str, Tensor], state: Tensors | None, round_number: int, gate: Gate | None
    ) -> tuple[Tensors, Tensors]:
        sums = self._sums(broadcast, self._scorecard, self._units.shares)
        return gate.release(sums, self._scorecard.sensitivity) if gate else sums, Tensors()

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        exact = Scorecard(self._scorecard.facts, private=False, bound=1.0)
        sums = self._sums(result, exact, torch.ones(len(self._records)))
        own = {"format": 1, "rows": len(self._records), "metrics": exact.metrics(sums)}
        own |= {"confusion": sums["confusion"].tolist()} if "confusion" in sums else {}
        write_file(folder / OWN_SCORES, json.dumps(own, indent=2) + "\n", mode=0o600)

    @torch.no_grad()
    def _sums(self, model: Mapping[str, Tensor], scorecard: Scorecard, shares: Tensor) -> Tensors:
        """One record at a time, so that none can change another's score, whatever weights the coordinator chose."""
        learner, total, failure = self._learner, scorecard.zeros(), None
        learner.write(unpack(model))
        learner.module.eval()
        for position, share in enumerate(shares.tolist()):
            try:
                with forgetting(learner.module):
                    record = learner.prepare(self._records.take(torch.tensor([position])))
                    outputs = learner.predict(record.inputs)
                    loss = float(learner.loss(outputs, record.targets).mean())
                own = scorecard.of_record(tree_map_only(Tensor, Tensor.cpu, outputs), record.targets.cpu(), loss)
            except Exception as error:  # which must not show that this record exists
                failure = error
                continue
            for name, tensor in own.items():
                total[name].add_(tensor, alpha=share)
        if failure:
            log.warning("Some held-out records could not be scored: %s: %s.", type(failure).__name__, failure)
        return total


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
