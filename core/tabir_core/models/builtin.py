"""The built-in models. None has a layer that mixes records, so all train privately."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from tabir_core.errors import InputError


def linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


def mlp(inputs: int, outputs: int, width: PositiveInt = 128, depth: PositiveInt = 2) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise([inputs, *[width] * depth]):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def cnn(shape: tuple[int, ...], outputs: int, width: PositiveInt = 16) -> nn.Module:
    """For images shaped (height, width) or (channels, height, width)."""
    if len(shape) not in (2, 3) or min(shape[-2:]) < 4:
        raise InputError(
            f"The built-in cnn needs images of at least 4 by 4, channels first, but records have shape {list(shape)}."
        )
    channels, rows, columns = (1, *shape)[-3:]
    return nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, (channels, rows, columns)),
        nn.Conv2d(channels, width, 5, stride=2, padding=2),
        nn.GroupNorm(1, width),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.GroupNorm(1, 2 * width),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * -(-rows // 4) * -(-columns // 4), outputs),
    )


MODELS = {"linear": linear, "mlp": mlp, "cnn": cnn}
