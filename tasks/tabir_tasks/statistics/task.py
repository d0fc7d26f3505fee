"""The coordinator's and the site's side of the statistics task."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.codec import Total
from tabir_core.job.job import Job
from tabir_core.privacy.plan import Stage
from tabir_core.storage import write_file
from tabir_core.tensors import Spec, Tensors
from tabir_tasks.statistics.answers import answers
from tabir_tasks.statistics.questions import Questions
from tabir_tasks.summing import SumTask

FILE = "statistics.json"


class Statistics(SumTask):
    """Releases all counts and sums in one round. Its state is those, and the number of `sites` in them."""

    def __init__(self, job: Job, device: str = "cpu") -> None:
        self.questions = Questions(job)
        sums = {name: Spec(shape, torch.float64) for name, shape in self.questions.shapes.items()}
        stage = Stage("counts and sums", sensitivity=self.questions.sensitivity, contribution=sums)
        super().__init__(job, [stage], result=sums | {"sites": Spec((), torch.float64)}, unknowns=len(sums))

    def sums(self, stage: Stage, broadcast: Mapping[str, Tensor], rows: Tensor, portions: Tensor) -> Tensors:
        return self.questions.sums(rows, portions)

    def initial_state(self) -> Tensors:
        return Tensors({name: torch.zeros(s.shape, dtype=s.dtype) for name, s in self.agreement.result.items()})

    def broadcast(self, state: Tensors, round_number: int, total_rows: int) -> Tensors:
        return Tensors()

    def step(self, state: Tensors, total: Total, round_number: int, total_rows: int) -> Tensors:
        return Tensors(total.values, sites=torch.tensor(len(total.sites), dtype=torch.float64))

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        if (sites := int(result["sites"])) < 1:
            return
        settings = self.job.settings
        privacy: dict[str, object] = {"mode": settings.privacy.mode}
        if guarantee := self.plan.guarantee:
            delta = guarantee.delta if guarantee.mechanism == "gaussian" else 0.0
            privacy |= {"epsilon": guarantee.epsilon, "delta": delta, "mechanism": guarantee.mechanism}
        unit = "people" if settings.clips_records and settings.privacy.person_column else "rows"
        heading = {"format": 1, "sites": sites, "counts": unit, "privacy": privacy}
        found = answers(self.questions, Tensors(result), self.plan.deviation(self.plan.stages[0], sites))
        write_file(folder / FILE, json.dumps(heading | found, indent=2, ensure_ascii=False) + "\n")
