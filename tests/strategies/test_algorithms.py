"""Each algorithm against something that owes nothing to it: pooled descent, a hand calculation, a closed form."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from support.federation import Federation, train
from support.jobs import MASKED, PRIVATE, REGRESSION, blob_sites, blobs, make_job
from tabir import Aggregate, Tensors
from tabir_core.data.records import TensorRecords
from tabir_core.models.learner import Learner
from tabir_strategies import STRATEGIES, FedAdam, FedAvgM, FedYogi

FULL_BATCH = 10**6
LINE = """
def build(inputs):
    model = nn.Linear(inputs, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return model
"""


def least_squares_job(folder, features, **tables):
    tables["training"] = {"batch_size": FULL_BATCH} | tables["training"]
    return make_job(folder, LINE, model={"factory": "own.py:build"}, data=REGRESSION | {"shape": [features]}, **tables)


@pytest.mark.parametrize("method", ["plain", "masked"])
def test_fedavg_with_one_full_batch_step_is_pooled_gradient_descent(tmp_path, method):
    partitions = blob_sites(7, 60, 400)
    training = {"rounds": 5, "local_steps": 1, "batch_size": FULL_BATCH, "learning_rate": 0.5}
    job = make_job(tmp_path, model={"factory": "mlp"}, training=training, aggregation={"method": method})
    pooled = Learner.of(job).module
    x, y = (
        torch.cat([partition.inputs for partition in partitions]),
        torch.cat([partition.targets for partition in partitions]),
    )
    optimizer = torch.optim.SGD(pooled.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(pooled(x), y).backward()
        optimizer.step()

    assert_close(train(job, partitions, tmp_path).model(), dict(pooled.state_dict()), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        ({"momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01)),
        ({"optimizer": "adam"}, lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.01)),
        ({"optimizer": "adamw"}, lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.01)),
    ],
)
def test_a_single_site_trains_as_torch_does(tmp_path, optimizer, reference):
    training = {"rounds": 1, "local_epochs": 4, "batch_size": FULL_BATCH, "weight_decay": 0.01} | optimizer
    job, records = make_job(tmp_path, training=training, federation={"sites": 1}), blobs(30)
    model = Learner.of(job).module
    stepper = reference(model.parameters())
    for _ in range(4):
        stepper.zero_grad()
        torch.nn.functional.cross_entropy(model(records.inputs), records.targets).backward()
        stepper.step()

    assert_close(train(job, [records], tmp_path).model(), dict(model.state_dict()))


# The loss is (w - 1)^2 and the rate 0.05. From w = 0 the first step gives 0.1, and the second adds
# 0.05 * (1.8 - 0.1 mu). Round two starts from there, and must be pulled towards there rather than towards zero.
@pytest.mark.parametrize(("mu", "after_one"), [(0, 0.19), (0.1, 0.1895), (10, 0.14)])
def test_fedprox_matches_a_hand_calculation(tmp_path, mu, after_one):
    training = {"rounds": 2, "local_steps": 2, "learning_rate": 0.05}
    job = least_squares_job(tmp_path, 1, training=training, strategy={"name": "fedprox", "mu": mu})
    federation = train(job, [TensorRecords(torch.ones(1, 1), torch.ones(1))] * 3, tmp_path)

    assert federation.model()["weight"].item() == pytest.approx(after_one + after_one * (1 - after_one), abs=1e-12)


def conflicting_sites():
    """Each has its own curvature and its own optimum, far from the others'."""
    rng, partitions = np.random.default_rng(0), []
    for rows in (20, 35, 50, 80, 200):
        x = rng.normal(size=(rows, 3)) * rng.uniform(0.5, 1.5, 3)
        partitions.append(TensorRecords(torch.tensor(x), torch.tensor(x @ rng.normal(0, 3, 3))))
    return partitions


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_scaffold_reaches_the_pooled_optimum_where_fedavg_stalls(tmp_path, momentum):
    partitions = conflicting_sites()
    optimum = np.linalg.lstsq(np.vstack([s.inputs for s in partitions]), np.hstack([s.targets for s in partitions]))[0]
    training = {"rounds": 150, "local_steps": 5, "learning_rate": 0.02 * (1 - momentum), "momentum": momentum}
    distance = {}
    for name in ("fedavg", "scaffold"):
        job = least_squares_job(
            tmp_path / name, 3, training=training, strategy={"name": name}, federation={"sites": 5, "cohort": 2}
        )
        distance[name] = np.linalg.norm(train(job, partitions, tmp_path / name).model()["weight"].numpy() - optimum)

    assert distance["scaffold"] < 1e-4
    assert distance["fedavg"] > 0.1


def test_scaffold_follows_the_papers_option_two(tmp_path):
    partitions, steps, eta = conflicting_sites(), 3, 0.03
    x, c, controls, rows = np.zeros(3), np.zeros(3), np.zeros((5, 3)), np.array([len(s) for s in partitions])
    job = least_squares_job(
        tmp_path,
        3,
        training={"rounds": 6, "local_steps": steps, "learning_rate": eta},
        strategy={"name": "scaffold"},
        federation={"sites": 5, "cohort": 3},
        aggregation=MASKED,
    )
    federation = train(job, partitions, tmp_path)
    for record in federation.rounds():
        cohort, ends = [int(name[-1]) for name in record["sites"]], []
        for i in cohort:
            a, b, y = partitions[i].inputs.numpy(), partitions[i].targets.numpy(), x
            for _ in range(steps):
                y = y - eta * (2 * a.T @ (a @ y - b) / len(b) - controls[i] + c)
            controls[i] += -c + (x - y) / (steps * eta)
            ends.append(y)
        x, c = np.average(ends, 0, rows[cohort]), np.average(controls, 0, rows)

    np.testing.assert_allclose(federation.model()["weight"][0], x, atol=1e-10)


def two_server_steps(strategy):
    weights = Tensors(w=torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64))
    state = strategy.initial_state(weights)
    for number, delta in enumerate([[3.0, -1.0, 0.0], [0.0, 1.0, 2.0]], 1):
        aggregate = Aggregate(number, {"delta": Tensors(w=torch.tensor(delta, dtype=torch.float64))}, 1, 1)
        weights, state = strategy.apply(weights, state, aggregate)
    return weights["w"].numpy()


def test_fedavgm_on_three_numbers():
    # v is [3, -1, 0], then [1.5, 0.5, 2].
    np.testing.assert_allclose(two_server_steps(FedAvgM(2.0, 0.5)), [1 + 6 + 3, 2 - 2 + 1, 3 + 0 + 4])


@pytest.mark.parametrize(
    ("kind", "v1", "v2"), [(FedAdam, [5, 1, 0.5], [2.5, 1, 2.25]), (FedYogi, [5.5, 1, 1], [5.5, 1, 3])]
)
def test_adaptive_strategies_on_three_numbers(kind, v1, v2):
    m1, m2 = np.array([1.5, -0.5, 0]), np.array([0.75, 0.25, 1])
    expected = [1, 2, 3] + 0.1 * m1 / (np.sqrt(v1) + 1) + 0.1 * m2 / (np.sqrt(v2) + 1)
    np.testing.assert_allclose(two_server_steps(kind(0.1, beta1=0.5, beta2=0.5, tau=1.0)), expected)


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_learns_with_dp_and_any_masking_it_allows(tmp_path, name, device):
    strategy = {"name": name} | ({"server_learning_rate": 0.2} if name in ("fedadam", "fedyogi") else {})
    training = {"rounds": 8, "local_steps": 3, "learning_rate": 0.5}
    aggregation = {} if STRATEGIES[name].needs_single_updates else MASKED
    job = make_job(tmp_path, training=training, strategy=strategy, privacy=PRIVATE, aggregation=aggregation)
    summary = Federation(job, blob_sites(500, 500, 500), tmp_path, test=blobs(500, 9), device=device).run()

    assert summary.metrics["accuracy"] > 0.9
    assert 2.9 < summary.privacy.epsilon <= 3
