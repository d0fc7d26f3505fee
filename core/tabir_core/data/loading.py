"""Loads a data file as the job describes it, and checks every record before any round begins."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tabir_core.data.records import DatasetRecords, Records, TensorRecords, in_order
from tabir_core.errors import InputError
from tabir_core.job.code import blaming, load_object
from tabir_core.job.job import Job
from tabir_core.job.settings import DataSettings


def load_records(job: Job, path: Path, *, for_training: bool = True) -> Records:
    settings, data = job.settings, job.settings.data
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    records: Records
    if data.loader:
        records = _from_loader(job, data.loader, path)
    elif job.schema and data.label:
        from tabir_core.data.tables import read_table  # pandas is slow to import

        one_row_per_id = for_training and settings.private and settings.privacy.unit != "row"
        records = read_table(path, job.schema, data.label, one_row_per_id=one_row_per_id)
    elif path.suffix.lower() == ".npz":
        records = _from_arrays(path)
    else:
        raise InputError(
            f"{path} is not an .npz file, so the job must say how to read it: "
            "set data.schema and data.label for a table, or data.loader for anything else."
        )
    check_records(records, data, path)
    return records


def check_records(records: Records, data: DataSettings, source: object) -> None:
    if len(records) == 0:
        raise InputError(f"{source} has no records.")
    seen, first_shapes = 0, None
    with blaming(f"Reading the records of {source}"):
        for batch in in_order(records):
            parts = [*tree_leaves(batch.inputs), batch.targets]
            if not all(isinstance(part, Tensor) for part in parts):
                raise InputError(f"{source}: inputs must be numbers or tensors. Encode text in the loader.")
            shapes = [list(part.shape[1:]) for part in parts]
            if shapes != (first_shapes := first_shapes or shapes):
                raise InputError(f"{source}: records differ in shape ({first_shapes}, {shapes}). Pad them to one.")
            if data.shape and isinstance(batch.inputs, Tensor) and shapes[0] != data.shape:
                raise InputError(f"{source}: records have shape {shapes[0]}, but data.shape is {data.shape}.")
            for part in parts:
                _refuse(~part.isfinite(), f"{source}: record {{}} holds NaN or infinity. Fill it in or drop it.", seen)
            _check_targets(batch.targets, data, source, seen)
            seen += len(batch)


def _check_targets(targets: Tensor, data: DataSettings, source: object, seen: int) -> None:
    if targets.is_floating_point():
        if data.classes:
            raise InputError(f"{source}: labels are floats, but data.classes is set. Store classes as integers.")
        if data.outputs and targets[0].numel() != data.outputs:
            raise InputError(f"{source}: a label has {targets[0].numel()} numbers, but data.outputs is {data.outputs}.")
    elif data.outputs:
        raise InputError(f"{source}: labels are integers, but data.outputs is set. Store numbers to predict as floats.")
    else:
        _refuse(targets < 0, f"{source}: record {{}} has a negative label. Number the classes from 0.", seen)
        if data.classes:
            message = f"{source}: record {{}} has a label outside 0 to {data.classes - 1}, the range of data.classes."
            _refuse(targets >= data.classes, message, seen)


def _refuse(wrong: Tensor, message: str, seen: int) -> None:
    if wrong.any():
        raise InputError(message.replace("record {}", f"record {seen + int(wrong.nonzero()[0, 0])}"))


def _from_arrays(path: Path) -> TensorRecords:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it was not written by numpy.savez")
        with np.load(path, allow_pickle=False) as arrays:
            names = {name.lower(): name for name in arrays}
            if not {"x", "y"} <= names.keys():
                raise InputError(f"{path} must hold arrays named x and y, but has {', '.join(arrays) or 'none'}.")
            x, y = arrays[names["x"]], arrays[names["y"]]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as numeric arrays: {error}.") from error
    if x.dtype.kind not in "fiub" or y.dtype.kind not in "fiub":
        raise InputError(f"{path}: x and y must be numeric, not {x.dtype} and {y.dtype}. Number the classes from 0.")
    if not x.ndim or not y.ndim or len(x) != len(y):
        raise InputError(f"{path}: x has shape {x.shape} and y {y.shape}, but both need one row for each record.")
    x = x[:, None] if x.ndim == 1 else x
    y = y[:, 0] if y.shape[1:] == (1,) else y
    inputs = x if x.dtype == np.uint8 else x.astype(x.dtype.newbyteorder("=") if x.dtype.kind == "f" else np.int64)
    targets = y.astype(y.dtype.newbyteorder("=") if y.dtype.kind == "f" else np.int64)
    return TensorRecords(torch.from_numpy(inputs), torch.from_numpy(targets))


def _from_loader(job: Job, reference: str, path: Path) -> Records:
    loader = load_object(job, "data.loader", reference)
    with blaming(f"data.loader, reading {path},"):
        dataset = loader(path)
    if isinstance(dataset, DataLoader):
        raise InputError(
            "data.loader returned a DataLoader. Return its dataset: Tabir draws the batches itself, "
            "because the privacy guarantee depends on how they are drawn."
        )
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"data.loader must return a dataset with a length and items, not {type(dataset).__name__}.")
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:  # a batch of these needs no loop
        inputs, targets = dataset.tensors
        return TensorRecords(inputs, targets if targets.is_floating_point() else targets.long(), scales_bytes=False)
    return DatasetRecords(dataset, job.settings.data.label)
