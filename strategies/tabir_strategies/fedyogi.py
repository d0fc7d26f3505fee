"""FedYogi (Reddi et al., 2021, algorithm 2): FedAdam with a second moment that changes additively."""

import torch

from tabir_core.tensors import Tensors
from tabir_strategies.fedadam import FedAdam


class FedYogi(FedAdam):
    """Takes a Yogi step at the coordinator. It has the same options as `FedAdam`."""

    def second_moment(self, v: Tensors, delta: Tensors) -> Tensors:
        return v - (1 - self.beta2) * delta**2 * (v - delta**2).map(torch.sign)
