"""Gives attacks what they need of a model's layers: the order in which they run, and differentiable kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tabir_core.devices import without_fused_rnns
from tabir_core.models.learner import Learner


@dataclass(frozen=True)
class Call:
    """One call of a layer during a forward pass, with the input that it got."""

    name: str
    layer: nn.Module
    input: Tensor

    def parameter(self, learner: Learner, kind: str) -> str | None:
        """Returns the name under which the layer's `weight` or `bias` is sent, or None if it is not trained."""
        own = getattr(self.layer, kind, None)
        return next((name for name, parameter in learner.parameters().items() if parameter is own), None)


@torch.no_grad()
def calls(learner: Learner, inputs: Tensor) -> list[Call]:
    """Runs the model on `inputs`, and returns the calls of the layers that have weights of their own, in order."""
    found: list[Call] = []
    with ExitStack() as undoing:
        for name, layer in learner.module.named_modules():

            def note(layer: nn.Module, arguments: tuple[Any, ...], name: str = name) -> None:
                if layer._parameters and arguments and isinstance(arguments[0], Tensor):
                    found.append(Call(name, layer, arguments[0]))

            undoing.enter_context(layer.register_forward_pre_hook(note))
            undoing.callback(setattr, layer, "training", layer.training)
        learner.module.eval()
        learner.predict(torch.cat([inputs, inputs]))  # BatchNorm may refuse a lone record
    return [Call(call.name, call.layer, call.input[: len(inputs)]) for call in found]


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    """Turns off fused kernels, for a forward pass that will be differentiated.

    The fused kernels for attention and recurrent layers have no second derivative. cuDNN's recurrent ones have no
    first derivative either in evaluation mode, which the attacks use.
    """
    has_rnn = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with sdpa_kernel(SDPBackend.MATH), without_fused_rnns() if has_rnn else nullcontext():
        yield
