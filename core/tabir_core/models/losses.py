"""The default loss, which follows the label's type, and the metrics that go with it."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

# Returns one loss for each record, or their mean.
Loss = Callable[[Tensor, Tensor], Tensor]


def default_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for integer labels, and squared error for floats."""
    if targets.is_floating_point():
        return per_record(errors(outputs, targets).square())
    return per_record(functional.cross_entropy(outputs, targets, reduction="none"))


def default_mean_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return errors(outputs, targets).square().mean()
    return functional.cross_entropy(outputs, targets)


def errors(outputs: Tensor, targets: Tensor) -> Tensor:
    # Reshaped, since outputs of (n, 1) less targets of (n,) would quietly broadcast to (n, n).
    return outputs.reshape(targets.shape) - targets


def per_record(losses: Tensor) -> Tensor:
    return losses.flatten(1).mean(1) if losses.dim() > 1 else losses
