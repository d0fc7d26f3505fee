"""Named tensors: their arithmetic, their layout and their bytes."""

import hashlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tabir_core.errors import ProtocolError


class Tensors(dict[str, Tensor]):
    """Named tensors with the arithmetic of one long vector, so that `x - eta * g` reads as it does on paper."""

    @classmethod
    def scalar(cls, value: float) -> "Tensors":
        """A single number, to keep or send beside vectors. `float()` reads it back."""
        return cls(value=torch.tensor(value, dtype=torch.float64))

    def __float__(self) -> float:
        (value,) = self.values()
        return float(value)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tensors":
        return Tensors({name: function(tensor) for name, tensor in self.items()})

    def zeros(self) -> "Tensors":
        return self.map(torch.zeros_like)

    def _combine(self, other: "Tensors | float", operation: Callable[[Tensor, Any], Tensor]) -> "Tensors":
        if not isinstance(other, Mapping):
            return self.map(lambda tensor: operation(tensor, other))
        if self.keys() != other.keys():
            raise KeyError(f"only one side has {sorted(self.keys() ^ other.keys())}")
        return Tensors({name: operation(tensor, other[name]) for name, tensor in self.items()})

    def __add__(self, other: "Tensors | float") -> "Tensors":
        return self._combine(other, operator.add)

    def __sub__(self, other: "Tensors | float") -> "Tensors":
        return self._combine(other, operator.sub)

    def __mul__(self, other: "Tensors | float") -> "Tensors":
        return self._combine(other, operator.mul)

    def __truediv__(self, other: "Tensors | float") -> "Tensors":
        return self._combine(other, operator.truediv)

    def __pow__(self, exponent: float) -> "Tensors":
        return self._combine(exponent, operator.pow)

    def __neg__(self) -> "Tensors":
        return self.map(operator.neg)

    __radd__ = __add__
    __rmul__ = __mul__


def pack(groups: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    """Several sets of tensors as one, named `group/name`."""
    return Tensors({f"{group}/{name}": tensor for group, part in groups.items() for name, tensor in part.items()})


def unpack(packed: Mapping[str, Tensor], *expected: str) -> dict[str, Tensors]:
    """Undoes `pack`. An empty group leaves no trace there, so name the groups that are `expected` regardless."""
    groups = {group: Tensors() for group in expected}
    for path, tensor in packed.items():
        group, _, name = path.partition("/")
        groups.setdefault(group, Tensors())[name] = tensor
    return groups


@dataclass(frozen=True, slots=True)
class Spec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The largest magnitude that a masked or encrypted sum must carry. The remaining bits go to precision.
    bound: float = field(default=2.0**18, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


Layout = Mapping[str, Spec]


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Asking torch for the type that a tensor has already is slow enough to show in a small model's steps."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def layout_bytes(layout: Layout) -> int:
    return sum(spec.nbytes for spec in layout.values())


def check_layout(found: Layout, expected: Layout) -> None:
    if found == expected:
        return
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            have, want = found.get(name, "missing"), expected.get(name, "absent")
            raise ProtocolError(f"tensor {name[:200]!r} is {have}, but should be {want}")


def largest_magnitude(tensor: Tensor) -> float:
    """NaN if any value is. One pass, with no temporary of the tensor's size."""
    if tensor.numel() == 0:
        return 0.0
    low, high = torch.aminmax(tensor)
    return float(torch.maximum(-low, high))


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        # A sum is the quickest pass, but one of finite values can overflow.
        if tensor.is_floating_point() and not (math.isfinite(tensor.sum()) or math.isfinite(largest_magnitude(tensor))):
            return name
    return None


def raw_bytes(tensor: Tensor) -> memoryview:
    """The tensor's own memory, where it is contiguous and on the CPU; otherwise a copy."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def tensors_hash(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, spec in sorted(layout_of(tensors).items()):
        digest.update(f"{name!r} {spec}\n".encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()
