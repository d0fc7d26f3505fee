import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.jobs import MASKED, PRIVATE, REGRESSION, blobs, save, write_job
from tabir_core.data.records import TensorRecords
from tabir_simulation import population, together
from tabir_simulation.scenario import Scenario
from tabir_simulation.simulation import Simulation

OWN = """
def lean():
    first = nn.Linear(4, 9, bias=False)
    return nn.Sequential(first, nn.ReLU(inplace=True), nn.Linear(9, 5), nn.GELU(), nn.Linear(5, 3))

def dropping():
    return nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 3))

def hooked():
    model = lean()
    model[2].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model

def repeating():
    squash = nn.Tanh()
    return nn.Sequential(nn.Linear(4, 9), squash, nn.Linear(9, 3), squash)

def frozen():
    model = lean()
    model[0].requires_grad_(False)
    return model
"""


def model_of(folder, out, **tables):
    records = blobs(400)
    if "data" in tables:
        records = TensorRecords(records.inputs, records.inputs.sum(1))
    tables["training"] = {"rounds": 3, "batch_size": 8} | tables.get("training", {})
    job = write_job(folder, OWN, federation={"sites": 14, "cohort": 11}, **tables)
    scenario = Scenario(job=job, data=[save(folder / "data.npz", records)], split="dirichlet:0.5")
    Simulation.of(scenario, None).run(folder / out, workers=1)
    return load_file(folder / out / "model.safetensors")


@pytest.fixture
def groups(monkeypatch):
    sizes, train = [], together.Company._train
    monkeypatch.setattr(together, "LARGEST_GROUP", 8)
    monkeypatch.setattr(together.Company, "_train", lambda *a: sizes.append(len(a[1])) or train(*a))
    return sizes


@pytest.mark.parametrize(
    "tables",
    [
        {"model": {"factory": "mlp"}, "training": {"local_epochs": 2}},
        {"model": {"factory": "own.py:lean"}, "training": {"local_steps": 7}, "aggregation": MASKED},
        {"data": REGRESSION, "strategy": {"name": "fedavgm"}, "training": {"learning_rate": 0.01}},
    ],
)
def test_unequal_sites_trained_in_one_call_reach_what_they_reach_one_by_one(tmp_path, monkeypatch, groups, tables):
    batched = model_of(tmp_path, "batched", **tables)
    monkeypatch.setattr(population, "group_size", lambda training, partitions: 1)

    assert_close(batched, model_of(tmp_path, "one by one", **tables), atol=2e-6, rtol=0)
    assert groups == [8, 3] * 3


@pytest.mark.parametrize(
    "tables",
    [
        *({"model": {"factory": f"own.py:{name}"}} for name in ("dropping", "hooked", "repeating", "frozen")),
        *({"training": setting} for setting in ({"momentum": 0.5}, {"weight_decay": 0.1}, {"optimizer": "adam"})),
        {"strategy": {"name": "fedprox"}},
        {"privacy": PRIVATE, "training": {"rounds": 1, "batch_size": 128}},
    ],
)
def test_anything_else_is_trained_site_by_site(tmp_path, groups, tables):
    model_of(tmp_path, "run", **tables)
    assert groups == []
