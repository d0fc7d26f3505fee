"""Finds the strategy and the aggregation method that a job names."""

from collections.abc import Mapping
from typing import Any, TypeVar

from tabir_core.aggregation.hook import Aggregation
from tabir_core.aggregation.masked import Masked
from tabir_core.aggregation.plain import Plain
from tabir_core.errors import InputError
from tabir_core.job.code import blaming, is_reference, load_object, resolve_options
from tabir_core.job.job import Job
from tabir_strategies import STRATEGIES
from tabir_strategies.strategy import Strategy

Plugin = TypeVar("Plugin")

AGGREGATIONS: dict[str, type[Aggregation]] = {"masked": Masked, "plain": Plain}


def load_strategy(job: Job) -> tuple[Strategy, dict[str, Any]]:
    """The strategy, and its options by key with defaults filled in."""
    table = job.settings.strategy
    return _load(job, "strategy.name", table.name, table.options, STRATEGIES, Strategy)


def load_aggregation(job: Job) -> tuple[Aggregation, dict[str, Any]]:
    table = job.settings.aggregation
    return _load(job, "aggregation.method", table.method, table.options, AGGREGATIONS, Aggregation)


def _load(
    job: Job, key: str, name: str, given: Mapping[str, Any], built_in: Mapping[str, type[Plugin]], base: type
) -> tuple[Plugin, dict[str, Any]]:
    if name not in built_in and not is_reference(name):
        raise InputError(f'{job.path}: {key} is {", ".join(built_in)} or "file.py:Class", not {name!r}.')
    kind = built_in.get(name) or load_object(job, key, name)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{job.path}: {key} must name a subclass of tabir.{base.__name__}, and {name} is not one.")
    table = key.partition(".")[0]
    options = resolve_options(job, table, kind, given)
    with blaming(key):
        plugin: Any = kind(**options)
    return plugin, {f"{table}.{option}": value for option, value in options.items()}
