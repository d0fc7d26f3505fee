import pytest
import torch
from torch import nn

from support.models import TOKENS, VECTORS, Lambda, Recurrent, records_for
from tabir_client.dp_sgd.preflight import preflight
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner


def check(module, shape=VECTORS, **loss):
    return preflight(Learner(module, private=True, **loss), records_for(shape).take(torch.arange(1)), 1.0)


def around(layer):
    """The last layer starts at zero, so the model's output alone would show nothing."""
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Flatten(), nn.Linear(4, 3))
    nn.init.zeros_(model[-1].weight)
    return model


class RunningMean(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4), persistent=persistent)

    def forward(self, x):
        self.mean += 0.1 * (x.detach().mean(0) - self.mean)
        return x


class Remembers(nn.Module):
    last = 0

    def forward(self, x):
        last, self.last = self.last, x.detach().mean()
        return x + last


class SetByFirstBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        if self.mean is None:
            self.mean = x.detach().mean(0)
        return x - self.mean


class FixedBatchNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.BatchNorm1d(4, track_running_stats=False).eval(),
        nn.BatchNorm1d(4, track_running_stats=False),
        FixedBatchNorm(4, track_running_stats=False),
    ],
)
def test_batchnorm_by_the_batchs_statistics_is_refused_in_every_guise(layer):
    with pytest.raises(InputError, match=r"Layer '1' \(\w*BatchNorm\w*\).*nn.GroupNorm"):
        check(around(layer))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x - 0.01 * x.detach().mean(0),
        lambda x: x / x.abs().max(),
        lambda x: x.softmax(0),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0),
        lambda x: nn.functional.batch_norm(x, None, None, training=True),
    ],
)
def test_a_layer_that_mixes_records_is_named(function):
    with pytest.raises(InputError, match=r"Layer '1' \(Lambda\) mixes the records"):
        check(around(Lambda(function)))


def test_a_recurrent_layer_that_runs_along_the_batch_is_named():
    with pytest.raises(InputError, match=r"Layer 'lstm'.*batch_first=True"):
        check(Recurrent(batch_first=False), TOKENS)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (RunningMean(persistent=True), "Layer '1' .* keeps statistics.*'mean'"),
        (RunningMean(persistent=False), "Layer '1' .* keeps statistics.*'mean'"),
        (SetByFirstBatch(), "Layer '1' .* remembers earlier records"),
        (Remembers(), "Layer '1' .* remembers earlier records"),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2, track_running_stats=True)), "track_running_stats"),
    ],
)
def test_a_layer_that_keeps_statistics_is_named(layer, message):
    with pytest.raises(InputError, match=message):
        check(around(layer))


@pytest.mark.parametrize("max_norm", [0.1, 100.0])
def test_an_embedding_that_rewrites_the_rows_it_looks_up_is_refused(max_norm):
    with pytest.raises(InputError, match=r"Layer '0' \(Embedding\).*max_norm"):
        check(nn.Sequential(nn.Embedding(11, 4, max_norm=max_norm), nn.Flatten(), nn.Linear(20, 3)), TOKENS)


def test_a_loss_that_weighs_records_against_each_other_is_refused():
    weights = torch.tensor([1.0, 1.0, 5.0])
    check(nn.Linear(4, 3), loss=nn.CrossEntropyLoss(weights, reduction="none"))
    with pytest.raises(InputError, match='reduction="none"'):
        check(nn.Linear(4, 3), loss=nn.CrossEntropyLoss(weights))


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.GroupNorm(2, 4), nn.LayerNorm(4), FixedBatchNorm(4)])
def test_harmless_layers_pass_and_the_model_is_left_as_it_was(layer):
    model = around(layer)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    check(model)

    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
