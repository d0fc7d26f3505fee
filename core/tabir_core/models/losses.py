"""The default loss, which follows the label's type, and the metrics that go with it."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

# Returns one loss for each record, or their mean.
Loss = Callable[[Tensor, Tensor], Tensor]


def default_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error for floats. Cross-entropy for integer labels: a binary one, if each output has a label."""
    if targets.is_floating_point():
        return per_record(errors(outputs, targets).square())
    if is_yes_or_no(outputs, targets):
        logits = outputs.reshape(targets.shape)
        return per_record(functional.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none"))
    return per_record(functional.cross_entropy(outputs, targets, reduction="none"))


def default_mean_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point() or is_yes_or_no(outputs, targets):
        return default_loss(outputs, targets).mean()
    return functional.cross_entropy(outputs, targets)


def is_yes_or_no(outputs: Tensor, targets: Tensor) -> bool:
    return outputs.numel() == targets.numel()


def errors(outputs: Tensor, targets: Tensor) -> Tensor:
    # Reshaped, since outputs of (n, 1) less targets of (n,) would quietly broadcast to (n, n).
    return outputs.reshape(targets.shape) - targets


def per_record(losses: Tensor) -> Tensor:
    return losses.flatten(1).mean(1) if losses.dim() > 1 else losses
