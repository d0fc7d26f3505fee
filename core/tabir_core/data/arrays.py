"""Records from NumPy arrays and .npz files."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tabir_core.data.records import TensorRecords, number_people
from tabir_core.data.schema import category_key
from tabir_core.errors import InputError


def from_arrays(path: Path, person: str | None = None, *, labelled: bool = True) -> TensorRecords:
    wanted = ["x", *["y"] * labelled, *([person.lower()] if person else [])]
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it was not written by numpy.savez")
        with np.load(path, allow_pickle=False) as arrays:
            names = {name.lower(): name for name in arrays}
            if not set(wanted) <= names.keys():
                raise InputError(
                    f"{path} must hold arrays named {' and '.join(wanted)}, but has {', '.join(arrays) or 'none'}."
                )
            found = {name: arrays[names[name]] for name in wanted}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as numeric arrays: {error}.") from error
    x = found["x"]
    records = from_numbers(x, found["y"] if labelled else np.zeros(x.shape[:1], np.int64), path)
    if not person:
        return records
    if (ids := found[person.lower()]).shape != (len(x),) or (ids != ids).any():
        raise InputError(f"{path}: {person} must hold one id for each of the {len(x)} records.")
    return replace(records, owners=number_people(map(category_key, ids.tolist())))


def has_labels(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "y.npy" in map(str.lower, archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False  # reading the arrays will say what is wrong


def from_numbers(x: NDArray[Any], y: NDArray[Any], source: object) -> TensorRecords:
    if x.dtype.kind not in "fiub" or y.dtype.kind not in "fiub":
        raise InputError(f"{source}: x and y must be numeric, not {x.dtype} and {y.dtype}. Number the classes from 0.")
    if not x.ndim or not y.ndim or len(x) != len(y):
        raise InputError(f"{source}: x has shape {x.shape} and y {y.shape}, but both need one row for each record.")
    x = x[:, None] if x.ndim == 1 else x
    y = y[:, 0] if y.shape[1:] == (1,) else y
    inputs = x if x.dtype == np.uint8 else x.astype(x.dtype.newbyteorder("=") if x.dtype.kind == "f" else np.int64)
    inputs = inputs.copy() if min(inputs.strides) < 0 else inputs  # torch cannot share a flipped array
    targets = y.astype(y.dtype.newbyteorder("=") if y.dtype.kind == "f" else np.int64)
    return TensorRecords(torch.from_numpy(inputs), torch.from_numpy(targets))
