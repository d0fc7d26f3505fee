"""The built-in models. None has a layer that mixes records, so all train privately."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tabir_core.data.channels import channels_first, has_channels_last
from tabir_core.errors import InputError

MOST_WEIGHTS = 250_000_000
MOST_LAYERS = 1000


def _refuse_too_many(weights: int) -> None:
    if weights > MOST_WEIGHTS:
        raise InputError(
            f"A built-in model may have {MOST_WEIGHTS:,} weights, and this one would have {weights:,}. "
            "Check model.args, data.shape and the number of outputs, or build it in a factory of your own."
        )


def linear(inputs: int, outputs: int) -> nn.Module:
    """Builds a single linear layer on the flattened inputs."""
    _refuse_too_many(inputs * outputs)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


def mlp(
    inputs: int, outputs: int, width: PositiveInt = 128, depth: Annotated[int, Field(gt=0, le=MOST_LAYERS)] = 2
) -> nn.Module:
    """Builds a multilayer perceptron with `depth` hidden ReLU layers of `width` units."""
    _refuse_too_many(width * (inputs + (depth - 1) * width + outputs))
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise([inputs, *[width] * depth]):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class ChannelsFirst(nn.Module):
    """Moves the channels of a batch of images from last to first, and flattens each image."""

    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, 1).flatten(1)


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns the shape as (channels, height, width), or None if records of this shape cannot be images."""
    return found if len(shape) in (2, 3) and min((found := channels_first(shape))[1:]) >= 4 else None


def cnn(shape: tuple[int, ...], outputs: int, width: PositiveInt = 16) -> nn.Module:
    """Builds a network of two convolutions with GroupNorm, and a linear layer.

    Images may be shaped (height, width) or (channels, height, width), or have up to three channels last.
    """
    if (found := image_shape(shape)) is None:
        raise InputError(f"The built-in cnn needs images of at least 4 by 4, but records have shape {list(shape)}.")
    channels, rows, columns = found
    features = 2 * width * -(-rows // 4) * -(-columns // 4)
    _refuse_too_many(5 * 5 * channels * width + 3 * 3 * width * 2 * width + features * outputs)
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
        nn.Linear(features, outputs),
    )


MODELS = {"linear": linear, "mlp": mlp, "cnn": cnn}
