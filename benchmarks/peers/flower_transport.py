"""Flower's leanest path, without TLS: clients add one to each weight and send the model back."""

import json
import resource
import statistics
import subprocess
import sys
import time
from itertools import pairwise

import flwr
import numpy as np


class Carrier(flwr.client.NumPyClient):
    def fit(self, weights: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [tensor + 1 for tensor in weights], 1, {}


def serve(address: str, sites: int, millions: int, rounds: int) -> None:
    ends: list[float] = []
    weights = [np.random.default_rng(index).random(10**6, np.float32) for index in range(millions)]
    strategy = flwr.server.strategy.FedAvg(
        initial_parameters=flwr.common.ndarrays_to_parameters(weights),
        min_available_clients=sites,
        min_fit_clients=sites,
        fraction_evaluate=0,
        evaluate_fn=lambda *_: ends.append(time.monotonic()),
    )
    del weights
    clients = [subprocess.Popen([sys.executable, "-m", __spec__.name, address]) for _ in range(sites)]
    flwr.server.start_server(server_address=address, strategy=strategy, config=flwr.server.ServerConfig(rounds))
    for client in clients:
        client.wait()
    seconds = statistics.median(after - before for before, after in pairwise(ends[1:]))
    print(json.dumps({"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}))


if __name__ == "__main__":
    address, *sizes = sys.argv[1:]
    if sizes:
        serve(address, *map(int, sizes))
    else:
        flwr.client.start_client(server_address=address, client=Carrier().to_client(), insecure=True)
