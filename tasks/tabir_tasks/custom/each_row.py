"""Applies a user's function to many rows at once, so that no row can affect another's result."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tabir_core.tensors import Tensors

# Every pass has this many rows. Kernels round differently for other sizes, so one row more could move the others.
PASS_ROWS = 256
# The functions that are known to take whole numbers as values, and never as positions.
NO_INDEXING = {"__get__", "__eq__", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "div", "clamp", "double"}


def each_row(function: Callable[[Tensor], Mapping[str, Tensor]], rows: Tensor, size: int = PASS_ROWS) -> Tensors:
    """Returns the function's results for up to `size` rows, stacked, in float64."""
    try:
        with _RefusingIndices():
            results = torch.vmap(function)(rows[torch.arange(size) % len(rows)])
    except _UsesIndices:
        singles = [torch.vmap(function)(row) for row in rows.split(1)]
        results = {name: torch.cat([single[name] for single in singles]) for name in singles[0]}
    return Tensors({name: values[: len(rows)].double() for name, values in results.items()})


class _UsesIndices(BaseException):
    """It is no `Exception`, so that the user's function does not catch it."""


class _RefusingIndices(TorchFunctionMode):
    """Under `vmap`, an index that is out of range can read or write another row's values."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_integers = any(not (own.is_floating_point() or own.dtype == torch.bool) for own in tensors)
        if has_integers and getattr(func, "__name__", "") not in NO_INDEXING:
            raise _UsesIndices
        return func(*args, **(kwargs or {}))
