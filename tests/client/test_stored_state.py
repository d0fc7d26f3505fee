"""What a model, a loss or an augmentation stores of one record reaches neither another record nor a contribution."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tabir
from support.federation import Federation
from support.jobs import BASE, MASKED, blobs
from support.models import VECTORS, one_record_loop, records_for
from tabir_client.dp_sgd import Clipper
from tabir_client.dp_sgd.preflight import preflight
from tabir_core.data.records import TensorRecords
from tabir_core.models.learner import Learner
from tabir_tasks.objects import job_with
from tabir_tasks.training.augmentation import Augmented
from tabir_tasks.training.builder import Training

SECRET = 98765.0
GLOBAL = 0.0


class Slotted:
    __slots__ = ("value",)


class Hoarder(nn.Module):
    """Stores a rare value in one of many places, and adds to its inputs whatever any of them holds."""

    on_class = 0.0

    def __init__(self, place, rejects_dummies=False):
        super().__init__()
        self.place, self.rejects_dummies, self.layer = place, rejects_dummies, nn.Linear(4, 3)
        self.trained, self.frozen = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("buffer", torch.zeros(1))
        self.register_buffer("expanded", torch.zeros(1).expand(4), persistent=False)
        self.plain, self.array, self.items, self.queue = torch.zeros(1), np.zeros(1), [], deque()
        self.nested, self.slotted = SimpleNamespace(table={"a": [0.0]}), Slotted()
        self.slotted.value = enclosed = 0.0

        def closure(more=0.0):
            nonlocal enclosed
            enclosed += more
            return enclosed

        self.closure = closure

    def store(self, value):
        global GLOBAL
        match self.place:
            case "trained" | "frozen" | "buffer" | "plain":
                getattr(self, self.place).data.fill_(value)
            case "rebound data":
                self.trained.data = torch.full_like(self.trained, value)
            case "new parameter":
                self.trained = nn.Parameter(torch.full_like(self.trained, value))
            case "expanded":
                self.expanded.data[0] = value
            case "array":
                self.array[0] = value
            case "items" | "queue":
                getattr(self, self.place).append(value)
            case "nested":
                self.nested.table["a"][0] = value
            case "slot":
                self.slotted.value = value
            case "closure":
                self.closure(value)
            case "class":
                type(self).on_class = value
            case "global":
                GLOBAL = value

    def forward(self, x):
        if self.rejects_dummies and (x >= 0).all() and (x <= 4).all() and len(x) > 1:
            raise ValueError("not like a real record")
        tensors = self.trained + self.frozen + self.buffer + self.expanded + float(self.plain)
        others = [*self.items, *self.queue, *self.nested.table["a"], self.slotted.value, self.closure(), self.array[0]]
        outputs = self.layer(x + tensors + float(sum(others)) + self.on_class + GLOBAL)
        if x.max() > 1000:
            self.store(float(x.max()))
        return outputs


PLACES = ["trained", "frozen", "buffer", "plain", "rebound data", "new parameter", "expanded", "array", "items"]
PLACES += ["queue", "nested", "slot", "closure", "class", "global"]


def with_secret(records):
    records.inputs[0, 0] = SECRET
    return records


def job_for(module, mode="local", **objects):
    tables = {"aggregation": MASKED, "privacy": {"mode": mode, "sample_rate": 1.0}}
    return job_with(BASE | tables, {}, {"model.factory": module} | objects)


@pytest.mark.parametrize("place", PLACES)
def test_a_stored_value_reaches_no_other_records_gradient(place, device):
    records, start = with_secret(records_for(VECTORS)), Hoarder(None)
    module = Hoarder(place)
    module.load_state_dict(start.state_dict())
    clipper = preflight(Learner(module.to(device), private=True), records.take(torch.arange(1)), 0.5)

    found = clipper.clipped_sum(records, torch.arange(13))
    assert_close(dict(found), one_record_loop(start, records, 0.5), check_device=False)
    assert_close(module.state_dict(), start.state_dict(), atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize("mode", ["local", "shared"])
@pytest.mark.parametrize("place", ["trained", "rebound data", "frozen", "buffer"])
def test_a_write_that_no_trial_saw_does_not_reach_the_model(tmp_path, place, mode):
    sites = [blobs(30, seed) for seed in range(3)]
    federation = Federation(job_for(Hoarder(place, rejects_dummies=True), mode), sites, tmp_path)
    with_secret(sites[0])
    federation.run()

    assert max(float(tensor.abs().max()) for tensor in federation.model().values()) < 10


@pytest.mark.parametrize("place", ["trained", "rebound data", "new parameter", "frozen", "buffer"])
@pytest.mark.parametrize("rejects_dummies", [False, True])
def test_a_write_on_a_rare_record_is_refused_before_the_run(place, rejects_dummies):
    training = Training(job_for(Hoarder(place, rejects_dummies)))

    with pytest.raises(tabir.InputError, match=r"\(Hoarder\) keeps statistics .* '(trained|frozen|buffer)'"):
        training.try_out(with_secret(blobs(300)), "the file")


@pytest.mark.parametrize("mode", ["local", "off"])
@pytest.mark.parametrize("place", ["trained", "frozen", "buffer"])
def test_test_and_held_out_records_leave_nothing_in_the_model(tmp_path, place, mode):
    train, test, held = ((r.inputs, r.targets) for r in (blobs(90), with_secret(blobs(9, 1)), with_secret(blobs(9, 2))))
    job = BASE | {"privacy": {"mode": mode}}
    result = tabir.simulate(job, train, model=Hoarder(place), test=test, site_test=held)

    assert max(float(tensor.abs().max()) for tensor in result.model.state_dict().values()) < 10


class Rescaled(nn.Module):
    """A loss that scales the outputs by the largest that it has seen, once that is very large."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, outputs, targets):
        loss = functional.cross_entropy(outputs / float(self.scale), targets)
        if outputs.abs().max() > 1000:
            self.scale.data.fill_(float(outputs.detach().abs().max()))
        return loss


def test_a_loss_carries_nothing_from_record_to_record():
    module, records = nn.Linear(4, 3), with_secret(records_for(VECTORS))
    clipper = Clipper(Learner(module, Rescaled(), private=True), 0.5, 1, batched=False)

    assert_close(dict(clipper.clipped_sum(records, torch.arange(13))), one_record_loop(module, records, 0.5))


def test_a_loss_that_needs_its_memory_is_refused():
    seen = []

    def annealed(outputs, targets):
        seen.append(len(targets))
        return functional.cross_entropy(outputs / len(seen), targets)

    with pytest.raises(tabir.InputError, match=r"model\.loss remembers earlier records"):
        Training(job_for(nn.Linear(4, 3), **{"model.loss": annealed})).try_out(blobs(9), "the file")


@pytest.mark.parametrize(("private", "expected"), [(True, [1, 2, 3]), (False, [1, 3, 6])])
def test_under_dp_an_augmentation_cannot_mix_in_earlier_records(private, expected):
    class Accumulating:
        def __init__(self):
            self.total = torch.zeros(1)

        def __call__(self, inputs):
            return self.total.add_(inputs)

    records = TensorRecords(torch.tensor([[1.0], [2.0], [3.0]]), torch.zeros(3))

    assert Augmented(records, Accumulating(), private=private).take(torch.arange(3)).inputs[:, 0].tolist() == expected
