"""Federated optimisation algorithms. Each file holds one, with the code for both the coordinator and the sites."""

from tabir_strategies.fedadam import FedAdam
from tabir_strategies.fedavg import FedAvg
from tabir_strategies.fedavgm import FedAvgM
from tabir_strategies.fedprox import FedProx
from tabir_strategies.fedyogi import FedYogi
from tabir_strategies.median import Median
from tabir_strategies.scaffold import Scaffold
from tabir_strategies.strategy import Strategy
from tabir_strategies.trimmed_mean import TrimmedMean

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}
