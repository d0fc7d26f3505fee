"""The coordinator's side of planned training: what to ask for in each round, and which stage reads the sum."""

import math

import torch

from tabir_core.aggregation.codec import Total
from tabir_core.privacy.plan import PrivacyPlan
from tabir_core.tensors import Tensors, pack
from tabir_tasks.planned import calibration, descent, interactions, stages, start
from tabir_tasks.planned.layout import FeatureLayout
from tabir_tasks.planned.state import Round, State

READERS = {
    stages.DISTRIBUTIONS: start.read_distributions,
    stages.CORRELATIONS: descent.read_correlations,
    stages.FIRST_FIT: descent.descend,
    stages.INTERACTIONS: interactions.read_interactions,
    stages.CORRELATIONS_AGAIN: descent.read_correlations,
    stages.FIT: descent.descend,
    stages.CALIBRATION: calibration.calibrate,
}
# The norm to which the sites clip a record's part, in the stages that have one.
CLIPS = {
    stages.CORRELATIONS: descent.gram_clip,
    stages.FIRST_FIT: descent.gradient_clip,
    stages.INTERACTIONS: interactions.clip,
    stages.CORRELATIONS_AGAIN: descent.gram_clip,
    stages.FIT: descent.gradient_clip,
    stages.CALIBRATION: calibration.clip,
}


class Planner:
    """Steps through the stages. It keeps nothing itself, so a run resumes from its state alone."""

    def __init__(self, layout: FeatureLayout, plan: PrivacyPlan) -> None:
        self._layout, self._plan = layout, plan

    def broadcast(self, packed: Tensors, number: int) -> Tensors:
        state, stage = State.unpacked(self._layout, packed), self._plan.stage_of(number)
        asked = Tensors(state.fit)
        if number == 1:
            asked["grids"] = start.first_grids(self._layout)
        if stage.name == stages.CALIBRATION:
            asked["grids"] = calibration.grids(self._layout, state.fit["base_logits"])
        if stage.name in CLIPS:
            asked["clip"] = torch.tensor(CLIPS[stage.name](state), dtype=torch.float64)
        everything = pack({"weights": state.model, "whitening": state.whitening, "round": asked})
        return Tensors({name: everything[name].contiguous() for name in stage.broadcast})

    def step(self, packed: Tensors, total: Total, number: int) -> Tensors:
        """Returns the state after a round."""
        plan, state = self._plan, State.unpacked(self._layout, packed)
        stage = plan.stage_of(number)
        before = sum(own.rounds for own in plan.stages[: plan.stages.index(stage)])
        noise = plan.deviation(stage, len(total.sites))
        with_whole_budget = max(noise * math.sqrt(stage.cost / plan.steps(1)), 1e-3)
        now = Round(stage, number - before - 1, total.rows, noise, with_whole_budget)
        READERS[stage.name](state, total.values, now)
        if number < plan.rounds and plan.stage_of(number + 1).name == stages.INTERACTIONS:
            interactions.prepare(state, now)
        return state.packed()
