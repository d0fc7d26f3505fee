"""Flower's SecAgg+ in its Ray simulator, with every client a neighbour of every other and no training."""

import json
import statistics
import sys
import time
from itertools import pairwise

import numpy as np
from flwr import client, common, server
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation

BACKEND = {
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
    "init_args": {"include_dashboard": False},
}


class Carrier(client.NumPyClient):
    def fit(self, weights: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [tensor + 0.01 for tensor in weights], 1, {}


def main(sites: int, parameters: int, rounds: int) -> None:
    ends, coordinator = list[float](), server.ServerApp()

    @coordinator.main()
    def coordinate(grid: server.Grid, context: common.Context) -> None:
        strategy = server.strategy.FedAvg(
            initial_parameters=common.ndarrays_to_parameters([np.zeros(parameters, np.float32)]),
            min_available_clients=sites,
            min_fit_clients=sites,
            fraction_evaluate=0,
            evaluate_fn=lambda *_: ends.append(time.monotonic()),
        )
        workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.67))
        workflow(grid, server.LegacyContext(context, server.ServerConfig(rounds), strategy))

    site = ClientApp(lambda context: Carrier().to_client(), mods=[secaggplus_mod])
    run_simulation(coordinator, site, sites, backend_config=BACKEND)
    print(json.dumps({"seconds": statistics.median(after - before for before, after in pairwise(ends[1:]))}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
