"""`tabir.simulate`: a federation from Python, with its job, model and records in memory or in files."""

import copy
import hashlib
import inspect
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import Dataset

from tabir.simulation import Simulation
from tabir.simulation.scenario import Sources, check_count, with_images_described
from tabir_core.data.loading import check_records, from_dataset, from_numbers, load_records
from tabir_core.data.records import Records
from tabir_core.errors import InputError, RunError
from tabir_core.job.code import IN_MEMORY
from tabir_core.job.job import Job, set_key
from tabir_core.job.toml import read_toml
from tabir_core.models.learner import Learner
from tabir_core.models.losses import Loss
from tabir_core.summary import MEANINGS, Summary
from tabir_core.tensor_files import load_tensors
from tabir_core.tensors import fingerprint
from tabir_server.checkpoints import RoundRecord
from tabir_server.run_folder import RunFolder
from tabir_strategies.strategy import Strategy

Array = Tensor | np.ndarray[Any, Any]
# A file or folder, a dataset, a table, or a pair (x, y).
Data = str | PathLike[str] | Dataset[Any] | pd.DataFrame | tuple[Array, Array]


@dataclass(frozen=True)
class Result:
    # On the CPU and in eval mode. A module that was passed in is left as it was.
    model: nn.Module
    history: list[RoundRecord]
    summary: Summary

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"Result(rounds={summary.rounds_completed}, metrics={summary.metrics}, epsilon={summary.privacy.epsilon})"
        )


def simulate(
    job: str | PathLike[str] | Mapping[str, Any],
    data: Data | list[Data],
    *,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    loss: Loss | None = None,
    strategy: Strategy | type[Strategy] | None = None,
    test: Data | None = None,
    site_test: Data | list[Data] | None = None,
    split: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    workers: int = 1,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    on_round: Callable[[RoundRecord], None] | None = None,
) -> Result:
    """Trains as `tabir simulate` does.

    `job` is a job file or its tables as a dict, and `overrides` sets keys such as "training.rounds". `data` is a list
    with each site's records, or one set to split. `model`, `loss` and `strategy` take the place of the job's own. With
    `out`, the run folder is kept, and an unfinished run in it is resumed.
    """
    given = {"model.factory": model, "model.loss": loss, "strategy.name": strategy}
    loaded = job_with(job, overrides or {}, {key: value for key, value in given.items() if value is not None})
    if loaded.settings.task != "train":
        raise InputError(f'tabir.simulate trains a model. Run task = "{loaded.settings.task}" from the command line.')
    sets, held_out = _listed(data), _listed(site_test)
    check_count(loaded, len(sets), "data", split)
    check_count(loaded, len(held_out) or 1, "site_test", None)
    loaded = with_images_described(loaded, [Path(one) for one in sets if isinstance(one, str | PathLike)])
    with tempfile.TemporaryDirectory(prefix="tabir-") as scratch:

        def read(sets: Sequence[Data], name: str, how: str | None = None) -> Sources:
            names = [f"{name}[{at}]" if len(sets) > 1 else name for at in range(len(sets))]
            return Sources(
                [_records(loaded, one, Path(scratch, n)) for one, n in zip(sets, names, strict=True)], names, how
            )

        sources, folder = read(sets, "data", split), Path(out or Path(scratch, "run"))
        loaded = sources.complete(loaded)
        scored = None if test is None else _records(loaded, test, Path(scratch, "test"), for_training=False)
        simulation = Simulation(loaded, sources, scored, read(held_out, "site_test") if held_out else None, device)
        was_finished = (folder / "summary.json").exists() and RunFolder(folder).summary().is_final
        summary = simulation.run(folder, workers=workers, on_round=on_round or (lambda record: None))
        if was_finished:
            warnings.warn(
                f"{folder} holds a finished run, which is returned as it is, whatever the data.", stacklevel=2
            )
        if summary.failed:
            raise RunError(MEANINGS[summary.stop_reason])
        module = Learner.of(loaded).module
        module.load_state_dict(load_tensors(folder / "model.safetensors")[0])
        return Result(module.eval(), RunFolder(folder).records(), summary)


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


def _listed(data: Data | list[Data] | None) -> list[Data]:
    return [] if data is None else data if isinstance(data, list) else [data]


def _records(job: Job, data: Data, scratch: Path, *, for_training: bool = True) -> Records:
    if isinstance(data, pd.DataFrame):
        if job.schema is None:
            raise InputError(f"{scratch.name} is a table, so the job needs data.schema and data.label.")
        data.astype("string").to_parquet(data := scratch.with_name(f"{scratch.name}.parquet"))
    if isinstance(data, str | PathLike):
        return load_records(job, Path(data), for_training=for_training)
    if job.settings.privacy.person_column:
        raise InputError(f"privacy.unit names a column, so {scratch.name} must be a table or an .npz file.")
    if isinstance(data, tuple) and len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) for part in data):
        x, y = (part.detach().cpu().numpy() if isinstance(part, Tensor) else part for part in data)
        records: Records = from_numbers(x, y, scratch.name)
    else:
        records = from_dataset(data, job, f"{scratch.name} is")
    check_records(records, job.settings.data, scratch.name)
    return records
