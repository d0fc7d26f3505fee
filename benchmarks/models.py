"""The models that the benchmarks train, or only carry."""

from itertools import pairwise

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


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        first = [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.GroupNorm(16, after), nn.ReLU()]
        self.body = nn.Sequential(*first, nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.GroupNorm(16, after))
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet() -> nn.Module:
    """ResNet-18 for 32 by 32 images, with GroupNorm: 11 million parameters."""
    blocks = [Residual(*widths) for widths in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    stem = [nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.GroupNorm(16, 64), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
