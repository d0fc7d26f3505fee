"""Detects a model that ends in a sigmoid or a softmax, whose outputs would be misread as logits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

SQUASHING = {"sigmoid", "sigmoid_", "special_expit", "hardsigmoid", "softmax"}
# After these, probabilities are still probabilities.
KEEPING = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim", "__getitem__"),
    *("contiguous", "clone", "to", "float", "double", "clamp", "clip"),
}
LEAST = 1e-15


class Probabilities(TorchFunctionMode):
    """Tracks the result of the last sigmoid or softmax in a forward pass.

    The outputs' values cannot show whether they are probabilities, since logits may lie from 0 to 1 too.
    """

    _last: Tensor | None = None
    # How many there were, if they came from a softmax.
    _competing = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in SQUASHING:
            self._last, self._competing = result, result.numel() * (name == "softmax")
        elif args and args[0] is self._last and name in KEEPING:
            self._last = result
        elif result is self._last:  # changed in place
            self._last = None
        return result

    def logits(self, outputs: Tensor) -> Tensor:
        """Converts the outputs to logits if they are probabilities, and otherwise returns them unchanged."""
        if outputs is not self._last:
            return outputs
        chances = outputs.double().clamp(LEAST, 1 - LEAST)
        return chances.log() if outputs.numel() == self._competing else chances.logit()
