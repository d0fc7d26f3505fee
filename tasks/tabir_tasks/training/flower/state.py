"""What a Flower strategy keeps on `self`, as tensors for a checkpoint: its arrays, and an outline in JSON."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from torch import Tensor

from tabir_core.tensors import Tensors


def as_tensor(content: Any, size: int = 0) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(content).encode().ljust(size)), dtype=torch.uint8)


def from_tensor(text: Tensor) -> Any:
    return json.loads(text.cpu().numpy().tobytes())


def saved(strategy: object) -> Tensors:
    """Attributes that are not data, such as functions, are left to the constructor."""
    arrays, outline = Tensors(), {}
    for name, value in vars(strategy).items():
        with suppress(TypeError):
            outline[name] = _outline(value, arrays)
    return Tensors(arrays, outline=as_tensor(outline))


def restore(strategy: object, state: Tensors) -> None:
    for name, outline in from_tensor(state["outline"]).items():
        setattr(strategy, name, _filled(outline, state))


def _outline(value: Any, arrays: Tensors) -> list[Any]:
    match value:
        case np.ndarray() | np.generic() | Tensor():
            arrays[key := str(len(arrays))] = torch.as_tensor(value).clone()
            return [
                "tensor" if isinstance(value, Tensor) else "array" if isinstance(value, np.ndarray) else "scalar",
                key,
            ]
        case None | bool() | int() | float() | str():
            return ["plain", value]
        case Parameters():
            return ["parameters", _outline(parameters_to_ndarrays(value), arrays)]
        case ArrayRecord():
            return ["record", _outline({name: array.numpy() for name, array in value.items()}, arrays)]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_outline(item, arrays) for item in value]]
    if type(value) is dict:
        return ["dict", [_outline(item, arrays) for item in value.items()]]
    raise TypeError


def _filled(outline: list[Any], arrays: Tensors) -> Any:
    match outline:
        case ["tensor", key]:
            return arrays[key].clone()
        case ["array", key]:
            return arrays[key].numpy().copy()
        case ["scalar", key]:
            return arrays[key].numpy()[()]
        case ["parameters", inner]:
            return ndarrays_to_parameters(_filled(inner, arrays))
        case ["record", inner]:
            return ArrayRecord({name: Array(array) for name, array in _filled(inner, arrays).items()})
        case ["list" | "tuple" | "dict" as kind, items]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind]([_filled(item, arrays) for item in items])
    return outline[1]
