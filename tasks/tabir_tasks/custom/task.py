"""Runs a `tabir.Task` on the engine, and holds each row to the stage's sensitivity whatever the task does."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.aggregation.codec import Total
from tabir_core.data.records import Records, in_order
from tabir_core.job.code import blaming
from tabir_core.job.job import Job
from tabir_core.job.keys import MOST_ROUNDS
from tabir_core.privacy.plan import Stage
from tabir_core.seeds import seeded_torch
from tabir_core.storage import write_file
from tabir_core.tensors import Tensors, check_layout, layout_of
from tabir_tasks.custom.each_row import PASS_ROWS, each_row
from tabir_tasks.plugins import load_task
from tabir_tasks.summing import SumTask

log = logging.getLogger(__name__)

FILE = "result.json"
# The room in a sum for each row and its noise, in units of the sensitivity.
LARGEST_PART = 2.0**18


class CustomTask(SumTask):
    """Adapts a `tabir.Task`. It first calls each of the task's methods on a dummy row, to find mistakes for free."""

    def __init__(self, job: Job, device: str = "cpu") -> None:
        assert job.schema is not None
        self.job = job
        self._task, terms = load_task(job)
        self._task.columns = columns = job.schema.inputs()
        dummy = torch.tensor([[0 if own.type == "category" else own.bounds[0] for own in columns.values()]]).double()
        stages = []
        with blaming(f"A trial of task {job.settings.task} on one dummy row"):
            state = self.initial_state()
            for stage in self._task.stages():
                _check(stage)
                sums = self._each_row(stage, state, dummy).map(lambda values: values.sum(0))
                bound = LARGEST_PART * (stage.sensitivity if job.settings.clips_records else 1)
                contribution = {name: replace(spec, bound=bound) for name, spec in layout_of(sums).items()}
                stages.append(replace(stage, broadcast=layout_of(state), contribution=contribution))
                state = self._updated(stage, state, sums, noise=1.0)
            if not stages:
                raise ValueError("stages() must return at least one stage")
            self._report(state)
        terms["stages"] = [[stage.name, stage.rounds, stage.cost, stage.sensitivity] for stage in stages]
        super().__init__(job, stages, layout_of(state), terms)

    def try_out(self, records: Records, source: object) -> None:
        with blaming(f"Running task {self.job.settings.task} on the rows of {source}"):
            state = self.initial_state()
            for batch in in_order(records, PASS_ROWS):
                for stage in self.plan.stages:
                    self._each_row(stage, state, batch.inputs)

    def sums(self, stage: Stage, broadcast: Mapping[str, Tensor], rows: Tensor, portions: Tensor) -> Tensors:
        total = Tensors({name: torch.zeros(s.shape, dtype=s.dtype) for name, s in stage.contribution.items()})
        pending = list(torch.arange(len(rows)).split(PASS_ROWS)) if len(rows) else []
        left_out = 0
        while pending:
            positions = pending.pop()
            try:
                total += self._clipped_sum(stage, Tensors(broadcast), rows[positions], portions[positions])
            except Exception:  # ending the round would show that a certain row exists, so halving finds that row
                pending += positions.chunk(2) if len(positions) > 1 else ()
                left_out += len(positions) == 1
        if left_out:
            log.warning("The task's contribute raised an error for %d rows, which are left out.", left_out)
        return total

    def _clipped_sum(self, stage: Stage, state: Tensors, rows: Tensor, portions: Tensor) -> Tensors:
        each = self._each_row(stage, state, rows)
        norms = torch.cat([values.reshape(len(rows), -1) for values in each.values()], 1).norm(dim=1)
        scales = (stage.sensitivity / norms).clamp(max=1) if self.job.settings.clips_records else 1.0
        scales = torch.where(norms.isfinite(), scales * portions, 0)
        sums = each.map(lambda values: torch.tensordot(scales, values.nan_to_num(0, 0, 0), 1))
        check_layout(layout_of(sums), stage.contribution)
        return sums

    def _each_row(self, stage: Stage, state: Tensors, rows: Tensor) -> Tensors:
        """Returns what the task makes of each row by itself."""

        def contribute(row: Tensor) -> dict[str, Tensor]:
            by_column = dict(zip(self._task.columns, row.unbind(), strict=True))
            return dict(self._task.contribute(stage, own_state, by_column))

        own_state = state.map(torch.clone)
        return each_row(contribute, rows)

    def initial_state(self) -> Tensors:
        with seeded_torch(0):
            return Tensors(self._task.initial_state())

    def broadcast(self, state: Tensors, round_number: int, total_rows: int) -> Tensors:
        return state

    def step(self, state: Tensors, total: Total, round_number: int, total_rows: int) -> Tensors:
        stage = self.plan.stage_of(round_number)
        with blaming(f"The update of task {self.job.settings.task}"):
            return self._updated(stage, state, total.values, self.plan.deviation(stage, len(total.sites)))

    def _updated(self, stage: Stage, state: Tensors, sums: Tensors, noise: float) -> Tensors:
        updated = Tensors(self._task.update(stage, state.map(torch.clone), sums, noise))
        for name in sorted(state.keys() | updated.keys()):
            if (new := layout_of(updated).get(name)) != (old := layout_of(state).get(name)):
                raise ValueError(
                    f"update must keep the state's names, shapes and types, but {name} was {old} and is {new}"
                )
        return updated

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        try:
            content = self._report(Tensors(result))
        except Exception as error:
            log.error("The task's report failed, so %s has its last state: %r", FILE, error)
            content = json.dumps({name: values.tolist() for name, values in result.items()})
        write_file(folder / FILE, content)

    def _report(self, state: Tensors) -> str:
        content = dict(self._task.report(state))
        return json.dumps(content, indent=2, ensure_ascii=False, default=lambda array: array.tolist()) + "\n"


def _check(stage: Stage) -> None:
    is_count = all(isinstance(count, int) and 1 <= count <= MOST_ROUNDS for count in (stage.rounds, stage.cost))
    if not (is_count and 1e-9 <= stage.sensitivity <= 1e9):
        raise ValueError(f"stage {stage.name!r} needs whole rounds and cost from 1, and a sensitivity from 1e-9 to 1e9")
    if stage != Stage(stage.name, stage.rounds, stage.cost, stage.sensitivity):
        raise ValueError(f"stage {stage.name!r} may set only name, rounds, cost and sensitivity")
