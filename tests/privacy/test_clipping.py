import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.models import MODELS, VECTORS, one_record_loop, records_for
from tabir_client.training.clipping import OneByOne, OpacusHooks
from tabir_client.training.preflight import preflight
from tabir_core.data.records import TensorRecords
from tabir_core.models.learner import Learner

EVERY = torch.arange(13)


def clipper_for(module, records, clip, device="cpu", **loss):
    return preflight(Learner(copy.deepcopy(module).to(device), private=True, **loss), records.take(EVERY[:1]), clip)


@pytest.mark.parametrize("clip", [0.1, 2.0, 1000.0])
@pytest.mark.parametrize("model", MODELS)
def test_clipped_sums_match_a_one_record_loop(model, clip, device):
    torch.manual_seed(0)
    build, shape = MODELS[model]
    module, records = build(), records_for(shape)
    clipper, expected = clipper_for(module, records, clip, device), one_record_loop(module, records, clip)

    for clipper.micro_batch in (1, 5, 64):
        assert_close(dict(clipper.clipped_sum(records, EVERY)), expected, atol=2e-5, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("model", ["mlp", "convolutions", "frozen base", "tied weights"])
def test_ordinary_models_do_not_fall_back_to_the_loop(model):
    build, shape = MODELS[model]
    assert not isinstance(clipper_for(build(), records_for(shape), 1.0), OneByOne)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_users_loss_is_clipped_record_by_record(reduction):
    def focal(outputs, targets):
        each = nn.functional.cross_entropy(outputs, targets, reduction="none")
        each = (1 - (-each).exp()) ** 2 * each
        return each.mean() if reduction == "mean" else each

    module, records = MODELS["mlp"][0](), records_for(VECTORS)
    found = clipper_for(module, records, 0.5, loss=focal).clipped_sum(records, EVERY)

    assert_close(dict(found), one_record_loop(module, records, 0.5, lambda *pair: focal(*pair).sum()))


@pytest.mark.parametrize("kind", [OneByOne, OpacusHooks])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 3e38])
def test_a_record_whose_gradient_is_not_finite_adds_nothing(kind, poison):
    module, records = nn.Sequential(nn.Linear(4, 3)), records_for(VECTORS)
    nn.init.constant_(module[0].weight, 2.0)
    expected = one_record_loop(module, TensorRecords(records.inputs[1:], records.targets[1:]), 1.0)
    records.inputs[0] = poison

    assert_close(dict(kind(Learner(module, private=True), 1.0, 8).clipped_sum(records, EVERY)), expected)


def test_an_empty_sample_sums_to_zero():
    records = records_for(VECTORS)
    total = clipper_for(nn.Linear(4, 3), records, 1.0).clipped_sum(records, EVERY[:0])

    assert_close(dict(total), {"weight": torch.zeros(3, 4), "bias": torch.zeros(3)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_never_lets_a_record_past_the_clip(dtype):
    records = records_for(VECTORS)
    clipper = clipper_for(MODELS["mlp"][0]().to(dtype), records, 0.01)
    for row in EVERY:
        total = clipper.clipped_sum(records, row[None])
        assert torch.cat([t.flatten() for t in total.values()]).norm().item() == pytest.approx(0.01, rel=1e-5)


def test_the_micro_batch_shrinks_as_the_model_grows():
    records = records_for(VECTORS)
    small, large = (clipper_for(nn.Sequential(nn.Linear(4, w), nn.Linear(w, 3)), records, 1.0) for w in (8, 200_000))
    sizes = []
    large.learner.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    large.clipped_sum(records, EVERY)

    assert max(sizes) == large.micro_batch < len(EVERY) < small.micro_batch
