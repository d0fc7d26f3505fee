"""Raises an ordinary error where a CUDA kernel would assert.

On a CPU, a label or an index out of range raises an exception, and the record is left out. On a GPU it fails an
assertion in the kernel, after which the process can never use the GPU again. A site that died so would show that a
certain record was sampled. So the arguments of such kernels are checked first, although that waits for the GPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def checking_arguments(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which the job's own code can run on records without failing a CUDA assertion."""
    return ArgumentChecks() if device.type == "cuda" else nullcontext()  # type: ignore[no-untyped-call]


class ArgumentChecks(TorchDispatchMode):
    """Validates the arguments of the kernels in `CHECKS` before each runs.

    It intercepts the kernels' own calls, so it works under vmap, and whichever torch function led to them.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if check := CHECKS.get(name):
            check(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _require(holds: Tensor, message: str = "an assertion of the model's failed") -> None:
    if not holds.all():
        raise ValueError(message)


def _in_range(indices: Tensor, size: int, *, from_end: bool = False) -> None:
    """Raises IndexError if an index is out of range. With `from_end`, negative indices are allowed."""
    if not ((indices >= (-size if from_end else 0)) & (indices < size)).all():
        raise IndexError(f"index out of range, in a dimension of size {size}")


def _rows(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> None:
    _in_range(indices, len(weight))


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, *_: Any, **__: Any) -> None:
    _in_range(indices, len(weight))
    _in_range(offsets, len(indices) + 1)
    _require(offsets.diff() >= 0, "offsets must not fall")


def _along(tensor: Tensor, dim: int, indices: Tensor, *_: Any, from_end: bool = False, **__: Any) -> None:
    _in_range(indices, tensor.size(dim) if tensor.dim() else 1, from_end=from_end)


def _subscripts(tensor: Tensor, subscripts: list[Tensor | None], *_: Any, **__: Any) -> None:
    dim = 0
    for indices in subscripts:
        is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
        if indices is not None and not is_mask:
            _in_range(indices, tensor.size(dim), from_end=True)
        dim += indices.dim() if indices is not None and is_mask else 1


def _flat(tensor: Tensor, indices: Tensor, *_: Any, **__: Any) -> None:
    _in_range(indices, tensor.numel(), from_end=True)


def _classes(scores: Tensor, targets: Tensor, *_: Any, **__: Any) -> None:
    _in_range(targets, scores.size(min(1, scores.dim() - 1)))


def _classes_or_ignored(scores: Tensor, targets: Tensor, _: Any, __: int, ignored: int) -> None:
    _classes(scores, targets.masked_fill(targets == ignored, 0))


def _class_lists(scores: Tensor, targets: Tensor, *_: Any) -> None:
    _classes(scores, targets.masked_fill(targets == -1, 0))


def _probabilities(values: Tensor) -> None:
    _require((values >= 0) & (values <= 1), "all probabilities must be from 0 to 1, and none NaN")


def _binary_cross_entropy(outputs: Tensor, targets: Tensor, *_: Any, **__: Any) -> None:
    _probabilities(outputs)
    _probabilities(targets)


def _bernoulli(tensor: Tensor, chances: Tensor | float | None = None, **_: Any) -> None:
    if not isinstance(chances, float | int):
        _probabilities(tensor if chances is None else chances)


def _not_negative(values: Tensor, *_: Any, **__: Any) -> None:
    _require(values >= 0, "all rates and counts must be at least 0, and none NaN")


def _multinomial(weights: Tensor, *_: Any, **__: Any) -> None:
    _not_negative(weights)
    _require((totals := weights.sum(-1)).isfinite() & (totals > 0), "the weights must have a finite sum above 0")


def _repeats(counts: Tensor, output_size: int | None = None) -> None:
    _not_negative(counts)
    if output_size is not None:
        _require(counts.sum() == output_size, "output_size must be the sum of the repeats")


def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> None:
    _require(torch.broadcast_tensors(mask, tensor)[0].sum() <= source.numel(), "the source is too small for the mask")


def _unpool(sides: int) -> Callable[..., None]:
    return lambda _, indices, size, *__: _in_range(indices, torch.Size(size[-sides:]).numel())


# By the kernel's name, without the underscores that mark it as private or as working in place.
CHECKS: dict[str, Callable[..., None]] = {
    "embedding": _rows,
    **dict.fromkeys(("embedding_bag", "embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along),
    "index_fill": partial(_along, from_end=True),
    **dict.fromkeys(("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"), _subscripts),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _classes_or_ignored),
    "multi_margin_loss": _classes,
    "multilabel_margin_loss_forward": _class_lists,
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "poisson": _not_negative,
    "multinomial": _multinomial,
    "repeat_interleave": _repeats,
    "masked_scatter": _masked_scatter,
    "max_unpool2d": _unpool(2),
    "max_unpool3d": _unpool(3),
    "assert_async": _require,
}
