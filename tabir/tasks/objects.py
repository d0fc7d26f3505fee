"""A job whose model, loss or strategy is a program's own object, and so is in no file."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from tabir_core.job.code import IN_MEMORY
from tabir_core.job.job import Job, set_key
from tabir_core.job.toml import read_toml
from tabir_core.tensors import fingerprint
from tabir_strategies.strategy import Strategy


def job_with(
    job: str | PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any], objects: Mapping[str, Any]
) -> Job:
    """`objects` are by the key that would name them in a file."""
    path = Path("the job") if isinstance(job, Mapping) else Path(job)
    content = copy.deepcopy(dict(job)) if isinstance(job, Mapping) else read_toml(path)
    if "strategy.name" in objects:
        content.pop("strategy", None)  # the options were another strategy's
    if isinstance(objects.get("model.factory"), nn.Module):
        content["model"] = {key: value for key, value in content.get("model", {}).items() if key == "loss"}
    held = {}
    for key, value in objects.items():
        is_built = key == "model.factory" and isinstance(value, nn.Module)
        held[reference := _reference(value)] = (lambda module=value: module) if is_built else value
        set_key(content, key, reference)
    for key, value in overrides.items():
        set_key(content, key, value.item() if isinstance(value, np.generic) else value)
    return replace(Job.of(content, path), objects=held)


def _reference(value: Any) -> str:
    """A name that changes with the code and the starting weights, so that a run is not resumed with others."""
    kind = value if hasattr(value, "__qualname__") else type(value)
    return f"{IN_MEMORY}{kind.__qualname__}-{hashlib.sha256(_described(value).encode()).hexdigest()[:12]}"


def _described(value: Any, depth: int = 3) -> str:
    """Its source, and the values that it has been given: as arguments, as attributes or from the scope around it."""
    if isinstance(value, Tensor):
        return fingerprint({"": value})
    if not (depth and (callable(value) or isinstance(value, Strategy))):
        return repr(value)
    parts: list[Any] = []
    with suppress(OSError, TypeError):  # typed at a prompt
        parts.append(inspect.getsource(value if hasattr(value, "__qualname__") else type(value)))
    if isinstance(value, partial):
        parts += [value.func, *value.args, *chain(*value.keywords.items())]
    elif inspect.isfunction(value):
        around = inspect.getclosurevars(value)
        numbers = [own for own in around.globals.values() if isinstance(own, int | float | str | Tensor)]
        parts += [value.__code__.co_code, *(value.__defaults__ or ()), *around.nonlocals.values(), *numbers]
    elif isinstance(value, nn.Module):
        public = [own for name, own in vars(value).items() if name[0] != "_" and name != "training"]
        parts += [repr(value), fingerprint(value.state_dict()), *public]
    return repr([_described(part, depth - 1) for part in parts])
