"""The built-in models. None has a layer that mixes records, so all train privately."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from tabir_core.errors import InputError


def linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


def mlp(inputs: int, outputs: int, width: PositiveInt = 128, depth: PositiveInt = 2) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise([inputs, *[width] * depth]):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, 1).flatten(1)


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """As (channels, height, width), if records of this shape can be images."""
    found = (shape[2], *shape[:2]) if len(shape) == 3 and shape[2] < 4 else (1, *shape)[-3:]
    return found if len(shape) in (2, 3) and min(found[1:]) >= 4 else None


def cnn(shape: tuple[int, ...], outputs: int, width: PositiveInt = 16) -> nn.Module:
    """For images shaped (height, width), (channels, height, width), or with up to three channels last."""
    if (found := image_shape(shape)) is None:
        raise InputError(f"The built-in cnn needs images of at least 4 by 4, but records have shape {list(shape)}.")
    channels, rows, columns = found
    return nn.Sequential(
        nn.Flatten() if found[-2:] == shape[-2:] else ChannelsFirst(),
        nn.Unflatten(1, found),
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
