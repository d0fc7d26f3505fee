"""A run folder and code that is in no file."""

import pytest
from torch import nn
from torch.testing import assert_close

import tabir
from support.jobs import BASE, blobs
from tabir_tasks.object_hash import object_hash

RECORDS = blobs(90)
PAIR = RECORDS.inputs, RECORDS.targets
NOTEBOOK = """
import threading, numpy as np, torch, tabir
from torch import nn

STEP, config, lock = 0.1, {"smoothing": 0.0, "names": {"a", "b", "c"}}, threading.Lock()

class Sign(tabir.Strategy):
    def __init__(self, *rates):
        self.rates = rates

    def apply(self, weights, state, aggregate):
        with lock:
            return weights + STEP * aggregate.mean["delta"], state

class Focal:
    def __init__(self, power):
        self.power = power

    def __call__(self, outputs, targets):
        return loss(outputs, targets) ** self.power

def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=config["smoothing"])

class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.activation(+x)

def build():
    return Net(torch.relu)

objects = Sign(np.int64(1), torch.tensor(2.0)), Focal(3), nn.Sequential(Net(torch.tanh)), build
"""


def fingerprints_in(notebook):
    exec(notebook, scope := {"__name__": "__main__"})
    return [object_hash(own) for own in scope["objects"]]


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ("= 0.1", "= 1.0", [0]),
        ("int64(1)", "int64(2)", [0]),
        ("tensor(2.0)", "tensor(3.0)", [0]),
        ("Focal(3)", "Focal(4)", [1]),
        (": 0.0", ": 0.9", [1]),
        ("torch.tanh", "torch.sigmoid", [2]),
        ("+x", "-x", [2, 3]),
        ("class Focal:", "# A comment.\npower = 7\nclass Focal:", []),
    ],
)
def test_a_fingerprint_follows_what_an_object_leads_to(before, after, changed):
    pairs = zip(fingerprints_in(NOTEBOOK), fingerprints_in(NOTEBOOK.replace(before, after)), strict=True)

    assert [at for at, (old, new) in enumerate(pairs) if old != new] == changed


def test_an_unfinished_run_resumes_with_the_same_objects_and_a_finished_one_is_refused(tmp_path):
    def run(smoothing, **options):
        loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
        return tabir.simulate(BASE, PAIR, loss=loss, **options).model.state_dict()

    with pytest.raises(ZeroDivisionError):
        run(0.1, out=tmp_path, on_round=lambda record: 1 / 0)
    with pytest.raises(tabir.InputError, match=r"another job: model\.loss"):
        run(0.2, out=tmp_path)
    assert_close(run(0.1, out=tmp_path), run(0.1))
    with pytest.raises(tabir.InputError, match=r"has ended.*Choose another out.*model\.safetensors"):
        run(0.1, out=tmp_path)
