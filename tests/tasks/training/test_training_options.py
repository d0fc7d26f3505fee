import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tabir
from support.jobs import blobs, make_job, write_job
from tabir_client.dp_sgd import Clipper
from tabir_core.models.learner import Learner

ONE_SITE = {"federation": {"sites": 1}, "aggregation": {"method": "plain"}}
MODES = pytest.mark.parametrize("mode", ["off", "local"])


def simulate(data, mode, training, facts=None, **options):
    job = ONE_SITE | {
        "model": {"factory": "linear"},
        "data": facts or {},
        "training": training,
        "privacy": {"mode": mode},
    }
    return tabir.simulate(job, data, device="cpu", **options)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_schedule_and_class_weights_are_torchs(schedule):
    records, start = blobs(40), nn.Linear(4, 3)
    training = {
        "rounds": 6,
        "learning_rate": 0.5,
        "schedule": schedule,
        "warmup_rounds": 2,
        "class_weights": {"1": 4.0},
    }
    found = simulate((records.inputs, records.targets), "off", training, model=start).model
    optimizer, schedulers = torch.optim.SGD(start.parameters(), 0.5), torch.optim.lr_scheduler
    decay = (
        schedulers.CosineAnnealingLR(optimizer, 4) if schedule == "cosine" else schedulers.LinearLR(optimizer, 1, 0, 4)
    )
    scheduler = schedulers.SequentialLR(optimizer, [schedulers.LinearLR(optimizer, 1 / 3, 1, 2), decay], [2])
    for _ in range(6):
        optimizer.zero_grad()
        functional.cross_entropy(
            start(records.inputs), records.targets, torch.tensor([0.25, 1, 0.25]), reduction="none"
        ).mean().backward()
        optimizer.step()
        scheduler.step()

    assert_close(found.state_dict(), start.state_dict())


@pytest.mark.parametrize("batched", [True, False])
def test_under_dp_a_class_weight_applies_after_clipping_and_never_passes_the_clip(tmp_path, batched):
    learner, records = Learner.of(make_job(tmp_path, training={"class_weights": [1, 10, 5]})), blobs(6)
    clipper = Clipper(learner, 0.01, 8, batched=batched)
    sums = [clipper.clipped_sum(records, torch.tensor([at])) for at in range(6)]

    norms = [math.hypot(*(tensor.norm() for tensor in each.values())) for each in sums]
    assert norms == pytest.approx([(0.001, 0.01, 0.005)[label] for label in records.targets], rel=1e-4)


@pytest.mark.parametrize("weights", [{"250.10": 4, "OTHER": 2}, [1, 4, 2]])
def test_classes_that_are_equal_as_numbers_keep_their_own_weights(tmp_path, weights):
    job = make_job(tmp_path, data={"classes": ["250.1", "250.10", "other"]}, training={"class_weights": weights})

    assert Learner.of(job).weights_of(torch.arange(3)).tolist() == [0.25, 1, 0.5]


def test_class_weights_must_name_the_classes(tmp_path):
    with pytest.raises(tabir.InputError, match="The classes are: 0, 1, 2"):
        Learner.of(make_job(tmp_path, training={"class_weights": {"ill": 3}}))


@MODES
def test_augmentation_sees_one_record_and_only_in_training(tmp_path, mode):
    code = """
    def mirror(inputs):
        assert inputs.shape == (4,) and inputs.untyped_storage().nbytes() == 16
        return -inputs
    """
    records = blobs(1500)
    job = write_job(tmp_path, code, data={"augment": "own.py:mirror"}, privacy={"mode": mode}, training={"rounds": 4})
    result = tabir.simulate(job, (records.inputs, records.targets), test=(-records.inputs, records.targets))

    assert result.summary.metrics["accuracy"] > 0.9


@MODES
def test_several_labels_for_a_record(mode):
    x = torch.randn(2000, 5, generator=torch.Generator().manual_seed(0))
    data = x, (x[:, :3] > 0).long()
    result = simulate(data, mode, {"rounds": 3, "learning_rate": 1.0}, test=(-x, 1 - data[1]))

    assert result.model(x).shape == (2000, 3)
    assert result.summary.metrics["accuracy"] > 0.9
    assert result.summary.metrics["loss"] == pytest.approx(
        functional.binary_cross_entropy_with_logits(result.model(-x), 1 - data[1].float()).item()
    )


@MODES
@pytest.mark.parametrize("channels", [1, 2], ids=["one logit", "a score for each class"])
def test_segmentation_with_augmentation_of_image_and_mask(tmp_path, mode, channels):
    code = f"""
    def build():
        return nn.Conv2d(1, {channels}, 1)

    def flip(image, mask):
        return (image.flip(-1), mask.flip(-1)) if torch.rand(()) < 0.5 else (image, mask)
    """
    x = torch.randn(600, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    data, facts = (x, (x[:, 0] > 0).long()), {"shape": None, "classes": None, "augment": "own.py:flip"}
    training = {"rounds": 4, "learning_rate": 1.0}
    job = write_job(
        tmp_path,
        code,
        model={"factory": "own.py:build"},
        data=facts,
        privacy={"mode": mode},
        training=training,
        **ONE_SITE,
    )

    assert tabir.simulate(job, data, test=tuple(part.flip(-1) for part in data)).summary.metrics["accuracy"] > 0.9
