"""Turns a table into a model's inputs and targets, each row by itself and the schema alone."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from tabir_core.data.cells import Floats, read_column
from tabir_core.data.records import TensorRecords
from tabir_core.data.schema import Column, Schema
from tabir_core.data.sheets import Sheet, read_sheet
from tabir_core.errors import InputError

log = logging.getLogger(__name__)


def read_table(path: Path, schema: Schema, label: str, *, one_row_per_id: bool) -> TensorRecords:
    sheet = read_sheet(path, schema)
    columns: dict[str, Floats] = {}
    notes = []
    for name, column in schema.columns.items():
        if column.type == "id":
            if one_row_per_id:
                _refuse_repeats(sheet, name)
            continue
        values = read_column(sheet, schema, name)
        columns[name] = values.numbers
        if values.unreadable:
            notes.append(f"{values.unreadable} unknown or unreadable in {name} count as missing")
        if column.type != "category":
            low, high = column.bounds
            if outside := int(((values.numbers < low) | (values.numbers > high)).sum()):
                notes.append(f"{outside} outside the bounds of {name} are clamped")
            columns[name] = (2 * values.numbers.clip(low, high) - low - high) / (high - low)

    targets = columns.pop(label)
    labelled = ~np.isnan(targets)
    if not labelled.any():
        raise InputError(f"{path}: no row has a value in the label column {label!r}.")
    if not labelled.all():
        notes.append(f"{int((~labelled).sum())} rows without a {label} are left out")
    if notes:
        log.warning("%s: %s.", path, "; ".join(notes))
    inputs = np.hstack([_encode(schema.columns[name], values[labelled]) for name, values in columns.items()])
    kind = torch.int64 if schema.columns[label].type == "category" else torch.float32
    return TensorRecords(torch.from_numpy(inputs), torch.from_numpy(targets[labelled]).to(kind))


def labelled_cells(path: Path, schema: Schema, label: str) -> pd.DataFrame:
    """The text of the rows that `read_table` makes records of."""
    sheet = read_sheet(path, schema)
    return sheet.cells[~np.isnan(read_column(sheet, schema, label).numbers)]


def _encode(column: Column, values: Floats) -> np.typing.NDArray[np.float32]:
    if column.type == "category":
        return np.asarray(values[:, None] == np.arange(column.width), np.float32)
    return np.stack([np.nan_to_num(values), np.isnan(values)], axis=1).astype(np.float32)


def _refuse_repeats(sheet: Sheet, name: str) -> None:
    ids = sheet.cells[name].str.casefold()
    if (repeated := ids[ids.duplicated() & (ids != "")]).size:
        raise InputError(
            f"{sheet.path}, row {repeated.index[0]}: the id in column {name!r} occurs more than once, and the privacy "
            "guarantee covers one row, not one person's several. Keep one row for each id, or accept that with "
            'privacy.unit = "row".'
        )
