"""The cross-device simulation of benchmarks.simulation, by Flower, by pfl, and by a loop written for it alone."""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from benchmarks.fashion import BATCH, COHORT, RATE, ROUNDS, SITES, partition
from benchmarks.models import mlp

Tick = Callable[[], None]


def train(module: nn.Module, site: int) -> None:
    (x, y), sgd = partition(site), torch.optim.SGD(module.parameters(), RATE)
    for batch in torch.randperm(len(y)).split(BATCH):
        sgd.zero_grad()
        nn.functional.cross_entropy(module(x[batch]), y[batch]).backward()
        sgd.step()


def loop(tick: Tick) -> None:
    module = mlp()
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    for _ in range(ROUNDS):
        mean = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for site in random.sample(range(SITES), COHORT):
            module.load_state_dict(weights)
            train(module, site)
            for name, tensor in module.state_dict().items():
                mean[name].add_(tensor, alpha=1 / COHORT)
        weights = mean
        tick()


def flower(tick: Tick) -> None:
    from flwr import app, clientapp, serverapp, simulation
    from flwr.serverapp.strategy import FedAvg

    from benchmarks.peers.flower_masking import BACKEND

    site, coordinator = clientapp.ClientApp(), serverapp.ServerApp()

    @site.train()
    def answer(request: app.Message, context: app.Context) -> app.Message:
        module = mlp()
        module.load_state_dict(request.content["arrays"].to_torch_state_dict())
        train(module, context.node_config["partition-id"])
        content = {"arrays": app.ArrayRecord(module.state_dict()), "metrics": app.MetricRecord({"num-examples": 1})}
        return app.Message(app.RecordDict(content), reply_to=request)

    @coordinator.main()
    def coordinate(grid: serverapp.Grid, context: app.Context) -> None:
        strategy = FedAvg(COHORT / SITES, fraction_evaluate=0.0, min_available_nodes=SITES)
        strategy.start(grid, app.ArrayRecord(mlp().state_dict()), ROUNDS, evaluate_fn=lambda *_: tick())

    simulation.run_simulation(coordinator, site, SITES, backend_config=BACKEND)


def pfl(tick: Tick) -> None:
    from pfl import algorithm, data, hyperparam, metrics
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.callback.base import TrainingProcessCallback
    from pfl.model.pytorch import PyTorchModel

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, metrics.Metrics]:
            tick()
            return False, metrics.Metrics()

    module, sites = mlp(), list(range(SITES))
    module.loss = lambda x, y, eval=False: nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y, eval=True: {}
    partitions = data.FederatedDataset.from_slices(
        {i: list(partition(i)) for i in sites}, data.get_user_sampler("random", sites)
    )
    algorithm.FederatedAveraging().run(
        algorithm.NNAlgorithmParams(
            ROUNDS, evaluation_frequency=ROUNDS + 1, train_cohort_size=COHORT, val_cohort_size=0
        ),
        SimulatedBackend(partitions, None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        hyperparam.NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        hyperparam.NNEvalHyperParams(local_batch_size=None),
        [Clock()],
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # their fastest setting for steps this small
    ends: list[float] = []
    {"loop": loop, "flower": flower, "pfl": pfl}[sys.argv[1]](lambda: ends.append(time.monotonic()))
    print(json.dumps({"seconds": statistics.median(after - before for before, after in pairwise(ends[1:]))}))
