"""A hash of a Python object's code and values, which is the same in the next process."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from tabir_core.tensors import tensors_hash

TABIR = ("tabir", "tabir_core", "tabir_strategies")


def object_hash(root: object) -> str:
    """Of all that it leads to, short of libraries' code. Files that it reads, for one, are out of sight."""
    digest, stack = hashlib.sha256(), [root]
    # By id: the place in the walk, and the object, kept so that no other gets its id.
    seen: dict[int, tuple[int, object]] = {}
    while stack:
        value = stack.pop()
        if value is None or type(value) in (bool, int, float, complex, str):
            digest.update(f"{value!r},".encode())
        elif isinstance(value, bytes):
            digest.update(hashlib.sha256(value).digest())
        elif id(value) in seen:
            digest.update(f"as {seen[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # equal constants may or may not be one object
                seen[id(value)] = len(seen), value
            parts: list[Any] = []
            with suppress(Exception):  # a lock or an open file counts by its type alone
                parts = _parts(value)
            digest.update(f"{type(value).__qualname__} of {len(parts)},".encode())
            stack += parts
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    match value:
        case Tensor() if not value.is_sparse:
            return [tensors_hash({"": value}), value.requires_grad]
        case nn.Module():
            return [type(value), vars(value) | {"training": None}]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case FunctionType():
            scope, code = value.__globals__, value.__code__
            used = {name: scope[name] for name in _globals(code) if name in scope}
            body = (code, used) if _is_own(scope.get("__name__", "")) else (value.__module__, value.__qualname__)
            return [body, value.__defaults__, value.__kwdefaults__, value.__closure__]
        case CellType():
            return [value.cell_contents]
        case type() if _is_own(value.__module__):
            return [value.__qualname__, value.__bases__, _members(value)]
        case type():
            return [value.__module__, value.__qualname__]
        case ModuleType():
            return [value.__name__, _members(value) if _is_own(value.__name__) else None]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case set() | frozenset():
            return sorted(value, key=repr)
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    # What pickle would store. Nothing is pickled, since its bytes hold addresses and name code instead of showing it.
    reduced = value.__reduce_ex__(4)
    return [reduced] if isinstance(reduced, str) else [[*p] if isinstance(p, Iterator) else p for p in reduced]


def _globals(code: CodeType) -> list[str]:
    read = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return read + [name for inner in code.co_consts if inspect.iscode(inner) for name in _globals(inner)]


def _members(holder: type | ModuleType) -> Mapping[str, Any]:
    """Without Python's own notes, some of which appear only on first use."""
    return {name: own for name, own in vars(holder).items() if name[:2] != "__" or inspect.isfunction(own)}


def _is_own(module: str) -> bool:
    if module == "__main__":
        return True
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    return not (package in sys.stdlib_module_names or package in (*TABIR, "torch") or "-packages/" in file)
