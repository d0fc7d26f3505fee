"""Shadow models: the job run again on records of the attacker's choosing, to learn how members look."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabir_audit.queries import Answers, ask
from tabir_core.data.records import Joined, Records, Subset
from tabir_core.job.job import Job
from tabir_simulation.subject import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shadow:
    # Which of the candidates it trained on.
    held: NDArray[np.bool_]
    candidates: Answers
    strangers: Answers


class Workshop:
    """Trains models as the run did, for as many sites of the same sizes, as far as the records allow."""

    def __init__(
        self, job: Job, sizes: Sequence[int], run: Runner, candidates: Records, filler: Records, strangers: Records
    ) -> None:
        if not (job.settings.guarantee and job.settings.guarantee.assumption) and (
            job.settings.masked or job.settings.encrypted
        ):
            job = job.changed(aggregation={"method": "plain"})  # which gives the same model sooner
        self._job, self._run, self._sizes = job, run, sizes
        self._candidates, self._filler, self._strangers = candidates, filler, strangers

    def shadows(self, count: int) -> list[Shadow]:
        """Each candidate is in a half of them, drawn at random."""
        held = torch.rand(count, len(self._candidates)).argsort(0) < count // 2
        shadows = []
        for number, own in enumerate(held, 1):
            log.info("Training shadow model %d of %d.", number, count)
            shadows.append(self.train(own))
        return shadows

    def train(self, held: Tensor) -> Shadow:
        own, wanted = held.nonzero()[:, 0], sum(self._sizes)
        filled = len(self._candidates) + torch.randperm(len(self._filler))[: max(0, wanted - len(own))]
        positions = torch.cat([own, filled])
        positions = positions[torch.randperm(len(positions))]
        # Every site gets one record, and a share of the rest.
        shares = torch.tensor(self._sizes).cumsum(0)[:-1] * (len(positions) - len(self._sizes)) // wanted
        cuts, pool = shares + torch.arange(1, len(self._sizes)), Joined([self._candidates, self._filler])
        learner = self._run(self._job, [Subset(pool, part) for part in positions.tensor_split(cuts)]).learner
        return Shadow(held.numpy(), ask(learner, self._candidates), ask(learner, self._strangers))
