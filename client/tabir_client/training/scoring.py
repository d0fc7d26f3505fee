"""The final model's scores on a site's own held-out records: exact for its operator, and noised for the federation."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from tabir_client.training.clipping import forgetting
from tabir_core.data.comparing import checksum_of
from tabir_core.data.records import Records
from tabir_core.models.chains import is_stock_chain
from tabir_core.models.learner import Learner
from tabir_core.models.losses import per_record
from tabir_core.models.scorecard import Scorecard
from tabir_core.storage import write_file
from tabir_core.summing import Summing
from tabir_core.tensors import Tensors, fingerprint, unpack

log = logging.getLogger(__name__)

FILE = "own-scores.json"
CHUNK = 64


class OwnScores(BaseModel):
    """Exact, so they stay in the site's state folder."""

    format: Literal[1] = 1
    rows: int
    metrics: dict[str, float]
    confusion: list[list[float]] | None = None
    # Which model was scored, and on which records.
    scored: str = ""

    @classmethod
    def read(cls, state: Path) -> "OwnScores | None":
        try:
            return cls.model_validate_json((state / FILE).read_bytes())
        except (OSError, ValidationError):
            return None


class _Answers(NamedTuple):
    positions: Tensor
    # None where only the job's own loss knows what they mean.
    outputs: Tensor | None
    targets: Tensor
    losses: Tensor


class Scoring(Summing):
    """One pass over the records gives both the sums to release and the exact ones."""

    def __init__(self, records: Records, learner: Learner, scorecard: Scorecard) -> None:
        super().__init__(records, scorecard.sensitivity, private=scorecard.private)
        self._learner, self._is_stock = learner, is_stock_chain(learner.module)
        self._scorecard, self._exact = scorecard, replace(scorecard, private=False, bound=1.0)
        # By the fingerprint of the model that was scored last.
        self._exact_sums: dict[str, Tensors] = {}

    @torch.no_grad()
    def sums(self, broadcast: Mapping[str, Tensor], portions: Tensor) -> Tensors:
        self._learner.write(unpack(broadcast))
        self._learner.module.eval()
        released, exact = self._scorecard.zeros(), self._exact.zeros()
        for chunk in torch.arange(len(self._records)).split(CHUNK):
            if parts := list(self._answers(chunk)):
                positions, outputs, targets, losses = (
                    None if part[0] is None else torch.cat(part) for part in zip(*parts, strict=True)
                )
                assert targets is not None and losses is not None
                released += self._scorecard.sums(outputs, targets, losses, portions[positions])
                exact += self._exact.sums(outputs, targets, losses, torch.ones(len(targets)).double())
        self._exact_sums = {fingerprint(broadcast): exact}
        return released

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        model, kept = fingerprint(result), OwnScores.read(folder)
        scored = f"{model} on {self._checksum}"
        if kept and kept.scored == scored:
            return
        if model not in self._exact_sums:
            self.sums(result, self._units.portions)
        sums = self._exact_sums[model]
        own = OwnScores(
            rows=int(sums["count"]),
            metrics=self._exact.metrics(sums),
            confusion=sums["confusion"].tolist() if "confusion" in sums else None,
            scored=scored,
        )
        write_file(folder / FILE, own.model_dump_json(indent=2, exclude_none=True) + "\n", mode=0o600)

    @cached_property
    def _checksum(self) -> str:
        return checksum_of(self._records)

    def _answers(self, positions: Tensor) -> Iterator[_Answers]:
        """Under DP each record goes by itself, so that none can change another's score, whatever the weights."""
        if len(positions) == 1 or not self._scorecard.private:
            try:
                yield self._run(positions)
                return
            except Exception as error:  # which must not show that this record exists
                if len(positions) == 1:
                    kind = type(error).__name__
                    log.warning("Held-out record %d is left out, after %s: %s.", int(positions), kind, error)
                    return
        for position in positions.split(1):
            yield from self._answers(position)

    def _run(self, positions: Tensor) -> _Answers:
        learner = self._learner
        with nullcontext() if self._is_stock else forgetting(learner.module):
            batch = learner.prepare(self._records.take(positions))
            outputs, logits = learner.outputs_and_logits(batch.inputs)
            losses = per_record(learner.loss(outputs, batch.targets)).cpu()
        if losses.shape != positions.shape:  # the job's own loss may be a mean already
            losses = losses.mean().expand(len(positions))
        outputs = outputs if batch.targets.is_floating_point() else logits
        return _Answers(positions, outputs.cpu() if isinstance(outputs, Tensor) else None, batch.targets.cpu(), losses)
