"""The built-in models. None has a layer that mixes records, so all train privately."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from tabir_core.data.channels import channels_first, has_channels_last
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
    return found if len(shape) in (2, 3) and min((found := channels_first(shape))[1:]) >= 4 else None


def cnn(shape: tuple[int, ...], outputs: int, width: PositiveInt = 16) -> nn.Module:
    """For images shaped (height, width), (channels, height, width), or with up to three channels last."""
    if (found := image_shape(shape)) is None:
        raise InputError(f"The built-in cnn needs images of at least 4 by 4, but records have shape {list(shape)}.")
    channels, rows, columns = found
    return nn.Sequential(
        ChannelsFirst() if has_channels_last(shape) else nn.Flatten(),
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
