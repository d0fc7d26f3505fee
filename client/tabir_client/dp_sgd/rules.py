"""Rules that compute a layer's per-record gradients from its input and its output's gradient.

They play the part of Opacus's grad samplers. A rule has its torch function's signature, but its input has the records
stacked in front. It returns the output with every leading dimension merged, that output's proper shape, and a function
from the output's gradient to the gradients of the weight and the bias. Parameters that no rule covers get explicit
gradients from torch.func.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tabir_client.dp_sgd.gradients import Explicit, Lookup, Outer, Product, RecordGradients
from tabir_core.models.manifest import widen

Gradients = tuple[RecordGradients, RecordGradients | None]
Backward = Callable[[Tensor], Gradients]
Applied = tuple[Tensor, tuple[int, ...], Backward]

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Applied:
    records, flat = len(input), input.reshape(-1, input.shape[-1])

    def backward(backprop: Tensor) -> Gradients:
        if len(flat) == records:
            return Product(widen(flat), backprop), Explicit(backprop)
        backprop = backprop.reshape(records, 1, -1, backprop.shape[-1])
        return Outer(widen(flat).view(*backprop.shape[:3], -1), backprop), Explicit(backprop.sum(2))

    return functional.linear(flat, weight, bias), (*input.shape[:-1], len(weight)), backward


def convolution(
    convolve: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Applied:
    """The rule for convolutions, which treats them as a linear layer applied to patches."""
    records, kernel = len(input), weight.shape[2:]
    flat = input.reshape(-1, *input.shape[-len(kernel) - 1 :])
    if channels_last and (order := CHANNELS_LAST.get(len(kernel))):
        weight = weight.to(memory_format=order, copy=True)
    output = convolve(flat, weight, bias, stride, padding, dilation, groups)

    def backward(backprop: Tensor) -> Gradients:
        patches = _patches(widen(flat), kernel, stride, padding, dilation)
        # Both become (records, groups, positions, features). Channels last, a patch is copied in long runs.
        inputs = patches.unflatten(1, (groups, -1)).movedim(2, -1).unflatten(0, (records, -1)).transpose(1, 2)
        inputs = inputs.reshape(records, groups, -1, weight[0].numel())
        backprop = backprop.flatten(2).unflatten(1, (groups, -1)).unflatten(0, (records, -1))
        backprop = backprop.permute(0, 2, 1, 4, 3).flatten(2, 3)
        return Outer(inputs, backprop, kernel=(len(weight), kernel.numel())), Explicit(backprop.sum(2))

    return output, (*input.shape[: -len(kernel) - 1], *output.shape[1:]), backward


def _patches(images: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Tensor:
    """Returns the patches that a convolution reads, as a view shaped (images, channels, *positions, *kernel)."""
    sides = len(kernel)

    def each(value: Any) -> list[int]:
        return [value] * sides if isinstance(value, int) else list(value) * (sides // len(value))

    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, each(dilation), strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(margin, margin) for margin in each(0 if padding == "valid" else padding)]
    if any(map(any, margins)):
        images = functional.pad(images, [margin for pair in reversed(margins) for margin in pair])
    for side, (span, step, gap) in enumerate(zip(spans, each(stride), each(dilation), strict=True)):
        images = images.unfold(2 + side, span, step)[..., ::gap]
    return images


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Applied:
    if options.get("max_norm") or options.get("scale_grad_by_freq"):
        raise NotImplementedError("max_norm and scale_grad_by_freq depend on the whole batch")
    ids = input.reshape(len(input), -1).long()

    def backward(backprop: Tensor) -> tuple[RecordGradients, None]:
        if padding_idx is not None:
            backprop = backprop.masked_fill((ids == padding_idx % len(weight))[:, :, None], 0)
        return Lookup(ids, backprop, len(weight)), None

    # Added to, since a lookup's result is a view, and the gradient of a view is lost if it is changed in place.
    return functional.embedding(ids, weight) + 0, (*input.shape, weight.shape[1]), backward


def _of_scale_and_shift(normalised: Tensor, backprop: Tensor, shape: Sequence[int], *dims: int) -> Gradients:
    """Returns the gradients of a normalising layer's weight and bias. Viewed as `shape`, the positions are `dims`."""
    of_weight = (backprop * normalised).reshape(shape).sum(dims)
    return Explicit(of_weight), Explicit(backprop.reshape(shape).sum(dims))


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Applied:
    def backward(backprop: Tensor) -> Gradients:
        normalised = functional.layer_norm(widen(input), normalized_shape, eps=eps)
        return _of_scale_and_shift(normalised, backprop, (len(input), -1, weight.numel()), 1)

    return functional.layer_norm(input, normalized_shape, weight, bias, eps), input.shape, backward


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Applied:
    flat = input.flatten(0, 1)

    def backward(backprop: Tensor) -> Gradients:
        normalised = functional.group_norm(widen(flat), num_groups, eps=eps)
        return _of_scale_and_shift(normalised, backprop, (*input.shape[:3], -1), 1, 3)

    return functional.group_norm(flat, num_groups, weight, bias, eps), input.shape, backward


def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Applied:
    """The rule for BatchNorm in eval mode, where it only scales and shifts each channel."""
    if training:
        raise NotImplementedError("BatchNorm in training mode depends on the whole batch")
    flat = input.flatten(0, 1)

    def backward(backprop: Tensor) -> Gradients:
        normalised = functional.batch_norm(widen(flat), widen(running_mean), widen(running_var), eps=eps)
        return _of_scale_and_shift(normalised, backprop, (*input.shape[:3], -1), 1, 3)

    return functional.batch_norm(flat, running_mean, running_var, weight, bias, eps=eps), input.shape, backward


# Each function's rule, and the names of its leading arguments.
_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
RULES: dict[Any, tuple[Callable[..., Applied], tuple[str, ...]]] = {
    functional.linear: (linear, _PLAIN),
    **{convolve: (partial(convolution, convolve), _PLAIN) for convolve in CONVOLUTIONS},
    functional.embedding: (embedding, ("input", "weight")),
    functional.layer_norm: (layer_norm, ("input", "normalized_shape")),
    functional.group_norm: (group_norm, ("input", "num_groups")),
    functional.batch_norm: (batch_norm, ("input", "running_mean", "running_var")),
}
