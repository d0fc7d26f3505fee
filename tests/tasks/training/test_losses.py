"""Outputs and labels that do not fit, although torch would raise no error."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from support.jobs import BASE
from tabir_core.data.records import TensorRecords, in_order
from tabir_core.errors import InputError
from tabir_tasks.objects import job_with
from tabir_tasks.training.builder import Training

X = torch.linspace(-1, 1, 40).view(10, 4)
Y = (torch.arange(10) % 2).float()


def tried(targets, loss=None, mode="off", outputs=1, **data):
    objects = {"model.factory": nn.Linear(4, outputs)} | ({"model.loss": loss} if loss else {})
    training = Training(job_with(BASE | {"data": data}, {"privacy.mode": mode}, objects))
    training.try_out(TensorRecords(X, targets), "the file")
    return training


@pytest.mark.parametrize(
    ("loss", "targets", "mode"),
    [
        (nn.MSELoss(), Y, "off"),
        (nn.MSELoss(), Y, "local"),
        (partial(functional.huber_loss, delta=0.1), Y, "off"),
        (nn.BCEWithLogitsLoss(), Y, "off"),
        (nn.BCEWithLogitsLoss(), Y.long(), "local"),
    ],
)
def test_torchs_losses_pair_a_column_of_outputs_with_flat_targets(loss, targets, mode):
    learner = tried(targets, loss, mode).learner

    assert_close(learner.mean_loss(next(in_order(TensorRecords(X, targets)))), loss(learner.module(X), Y[:, None]))


@pytest.mark.parametrize(
    ("loss", "targets", "mode"),
    [
        (lambda outputs, targets: (outputs - targets).square().mean().sqrt(), Y, "off"),
        (lambda outputs, targets: functional.mse_loss(outputs, targets), Y, "local"),
        (lambda outputs, targets: functional.binary_cross_entropy_with_logits(outputs, targets), Y, "off"),
        (lambda outputs, targets: (outputs[:, 0] - targets).abs(), Y[:, None], "off"),
    ],
)
def test_a_loss_of_the_users_own_that_broadcasts_is_refused(loss, targets, mode):
    with pytest.raises(InputError, match=r"every record's target.*outputs\.reshape\(targets\.shape\)"):
        tried(targets, loss, mode)


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, targets: (outputs[:, 0] - targets).square(),
        lambda outputs, targets: (outputs - targets[:, None]).square(),
        lambda outputs, targets: ((outputs - outputs[:, 0]) * (targets[:, None] < targets)).relu().mean(),
    ],
    ids=["flat", "column", "ranking"],
)
def test_one_that_minds_its_shapes_is_left_alone(loss):
    assert tried(Y, loss).learner.loss is loss


@pytest.mark.parametrize(("outputs", "data"), [(1, {}), (1, {"classes": 3}), (2, {})])
def test_a_model_with_too_few_outputs_for_the_classes_is_refused(outputs, data):
    labels = torch.tensor([0, 1] * 4 + [1, 2])
    training = tried(labels.clamp(max=1), outputs=outputs, **data)

    with pytest.raises(InputError, match=r"labels of the file go from 0 to 2\. Give it 3 outputs"):
        tried(labels, outputs=outputs, **data)
    with pytest.raises(InputError, match="labels of --test go from 0 to 2"):
        training.coordinator_task(TensorRecords(X, labels))


@pytest.mark.parametrize("data", [{}, {"classes": 4}, {"classes": 4, "multilabel": True}])
def test_a_logit_for_each_of_several_labels_is_enough(data):
    tried((X > 0).long(), outputs=4, **data)
