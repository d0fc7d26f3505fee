"""Each release of planned training: its sensitivity, its noise, and what it adds up to."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from support.accountant import independent_epsilon
from support.federation import Federation
from tabir_client.statement import statement
from tabir_core.aggregation.codec import Total
from tabir_core.data.records import Subset, TensorRecords
from tabir_core.tensors import Tensors, layout_of, unpack
from tabir_server.captures import Captures
from tabir_tasks.planned import stages
from tabir_tasks.planned.whitening import Whitening
from tabir_tasks.registry import builder_for


def honest_rounds(builder, records):
    """Yields each stage's last round and its broadcast, in a run with no noise."""
    task, site, plan = builder.coordinator_task(None), builder.site_task("one", records), builder.agreement.plan
    state = task.initial_state()
    for number in range(1, plan.rounds + 1):
        broadcast = task.broadcast(state, number, len(records))
        if number == plan.rounds or plan.stage_of(number) is not plan.stage_of(number + 1):
            yield number, broadcast
        sums, _ = site.contribute(broadcast, None, number, None)
        state = task.step(state, Total(sums, len(records), ("a", "b", "c")), number, len(records))


def lies(honest, generator):
    def random(scale):
        return honest.map(lambda t: (scale * torch.randn(t.shape, generator=generator).double()).to(t.dtype))

    yield honest
    yield honest.zeros()
    yield Tensors({name: t * 1e-9 if name == "round/clip" else t for name, t in honest.items()})
    for scale in (0.3, 30.0, 1e30):
        yield random(scale)
        yield Tensors({name: t if name.startswith("round") else random(scale)[name] for name, t in honest.items()})


def distance(one, other):
    return math.sqrt(sum(float(difference.square().sum()) for difference in (one - other).values()))


@pytest.mark.parametrize(
    ("label", "most_in_full"), [("ill", 1600), ("grade", 1600), ("cost", 1600), (["ill", "rare"], 1600), ("ill", 100)]
)
def test_no_broadcast_lets_a_row_or_a_person_move_a_sum_by_more_than_one(study, monkeypatch, label, most_in_full):
    for module in ("whitening", "covariance", "stages"):
        monkeypatch.setattr(f"tabir_tasks.planned.{module}.MOST_IN_FULL", most_in_full)
    job, records = study.load(label, rows=3000)
    builder, generator = builder_for(job), torch.Generator().manual_seed(0)
    some, extremes = records.take(torch.arange(150)), records.take(torch.arange(150, 153))
    extremes.inputs[0] = torch.tensor([120, 1e10, 3, -3, 2, 1.67e9])
    extremes.inputs[1] = math.nan

    def site_with(rows, owners):
        inputs, targets = (
            torch.cat([extremes.inputs[rows], some.inputs]),
            torch.cat([extremes.targets[rows], some.targets]),
        )
        people = torch.cat([torch.tensor(owners, dtype=torch.int64), torch.arange(150)])
        return builder.site_task("any", TensorRecords(inputs, targets, owners=people))

    without = site_with([], [])
    neighbours = [site_with([0], [-1]), site_with([1], [-1]), site_with([0, 0, 1, 2], [-1] * 4)]
    for number, honest in list(honest_rounds(builder, records)):
        moves = []
        for broadcast in lies(honest, generator):
            sums, _ = without.contribute(broadcast, None, number, None)
            assert layout_of(sums) == builder.agreement.plan.stage_of(number).contribution
            moves += [distance(own.contribute(broadcast, None, number, None)[0], sums) for own in neighbours]
        assert all(move <= 1 + 1e-6 for move in moves) and max(moves) > 0.45, (number, moves)


@pytest.mark.parametrize("most_whitened", [768, 180])
def test_the_gradient_is_that_of_a_loop_over_the_records(study, monkeypatch, most_whitened):
    monkeypatch.setattr("tabir_tasks.planned.layout.MOST_WHITENED", most_whitened)
    job, records = study.load("grade", rows=3000)
    builder = builder_for(job)
    number, broadcast = list(honest_rounds(builder, records))[-2]
    few = records.take(torch.arange(40))
    found, _ = builder.site_task("few", TensorRecords(few.inputs, few.targets)).contribute(
        broadcast, None, number, None
    )

    model, white = builder.model, Whitening.of(unpack(broadcast)["whitening"])
    start, expected = model.weights.detach(), 0
    for at in range(40):
        whitened = torch.zeros_like(start, requires_grad=True)
        logits = torch.func.functional_call(
            model, {"weights": start + white.weights(whitened)}, few.inputs[at : at + 1]
        )
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, few.targets[at : at + 1]), whitened)
        expected -= gradient / max(float(broadcast["round/clip"]), float(gradient.norm()))

    assert builder.agreement.plan.stage_of(number).name == stages.FIT
    assert_close(found["gradient"], expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("mode", ["local", "shared"])
def test_the_noise_in_every_stage_is_what_the_ledger_claims_and_adds_up_to_the_budget(study, mode):
    job, records = study.load("ill", rows=1500, privacy={"mode": mode, "epsilon": 2.0})
    parts = [Subset(records, own) for own in torch.arange(1500).chunk(3)]
    federation = Federation(job, parts, study.folder)
    federation.coordinator._capture = range(1000)
    assert federation.run().stop_reason == "completed"
    plan, captures, spent = federation.training.agreement.plan, Captures(study.run), statement(study.folder / "site-0")
    pooled, scaled = federation.training.site_task("all", records), {stage.name: [] for stage in plan.stages}

    for number, capture in captures.items():
        exact, _ = pooled.contribute(capture.broadcast, None, number, None)
        stage, noise = plan.stage_of(number), capture.mean * 1500 - exact
        claimed = spent.jobs[0].noise_multiplier / math.sqrt(stage.cost) * math.sqrt(3 if mode == "local" else 3 / 2)
        scaled[stage.name] += [own.flatten() / claimed for own in noise.values()]

    for name, parts in scaled.items():
        values = torch.cat(parts).numpy()
        assert abs(np.log(values.std())) < 6 / math.sqrt(2 * len(values)), name
    assert spent.jobs[0].steps == sum(stage.rounds * stage.cost for stage in plan.stages)
    assert 1.9 < independent_epsilon([event.model_dump() for event in spent.events], 1e-6) <= 2.0


def test_features_that_cancel_do_not_let_huge_residuals_amplify_rounding(study):
    job, records = study.load("cost", rows=6000)
    builder = builder_for(job)
    number, broadcast = list(honest_rounds(builder, records))[-2]
    lie = Tensors(broadcast.zeros(), **{name: broadcast[name] for name in ("weights/knots", "weights/label_spread")})
    lie["weights/weights"] += 1e4
    lie["weights/factors"][0] = 4
    lie["whitening/left"][0], lie["whitening/left"][builder.model.layout.blocks[0]] = -1000, 1000
    whole, less = (builder.site_task("any", own) for own in (records, Subset(records, torch.arange(1, 6000))))

    assert distance(*(site.contribute(lie, None, number, None)[0] for site in (whole, less))) <= 1
