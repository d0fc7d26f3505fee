"""Tabir: private federated learning for PyTorch. What this module exports is the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tabir_core.aggregation.hook import Aggregation, Attempt, AttemptError, Conversation, Payload, Sum
    from tabir_core.errors import ProtocolError
    from tabir_core.tensors import Spec, Tensors
    from tabir_strategies.strategy import Aggregate, LocalResult, LocalRound, Strategy, Vectors

__all__ = [
    "Aggregate",
    "Aggregation",
    "Attempt",
    "AttemptError",
    "Conversation",
    "LocalResult",
    "LocalRound",
    "Payload",
    "ProtocolError",
    "Spec",
    "Strategy",
    "Sum",
    "Tensors",
    "Vectors",
]

_HOMES = ("tabir_core.errors", "tabir_core.tensors", "tabir_core.aggregation.hook", "tabir_strategies.strategy")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without torch."""
    if name in __all__:
        return next(getattr(home, name) for home in map(importlib.import_module, _HOMES) if hasattr(home, name))
    raise AttributeError(f"module 'tabir' has no attribute {name!r}")
