"""The models that the benchmarks train, or only carry."""

import torch
from torch import nn


class Cargo(nn.Module):
    """Weights to move, in tensors of a million. Training touches all of them once, and costs next to nothing else."""

    def __init__(self, parameters: int) -> None:
        super().__init__()
        self.holds = nn.ParameterList(torch.rand(min(10**6, parameters - at)) for at in range(0, parameters, 10**6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * sum(hold[0] for hold in self.holds) / len(self.holds)


def mlp() -> nn.Module:
    """784-200-200-10: 199,210 parameters."""
    hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))


def cnn() -> nn.Module:
    """The usual network for DP-SGD on 28 by 28 images: 26,010 parameters."""
    first = [nn.Conv2d(1, 16, kernel_size=8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)]
    second = [nn.Conv2d(16, 32, kernel_size=4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10))
