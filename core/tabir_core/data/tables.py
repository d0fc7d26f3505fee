"""Turns a table into values, and those into a model's inputs and targets: each row by itself and the schema alone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from tabir_core.data.cells import GAPS, Floats, read_column
from tabir_core.data.records import TensorRecords, number_people
from tabir_core.data.schema import Column, Schema, category_key
from tabir_core.data.sheets import Sheet, read_sheet
from tabir_core.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """The rows that have their labels."""

    cells: pd.DataFrame
    # For each column that is modelled: numbers within its bounds or categories' positions, with NaN for a gap.
    values: dict[str, Floats]
    people: torch.Tensor | None
    ids: torch.Tensor


def read_rows(
    path: Path, schema: Schema, labels: Sequence[str] = (), *, person: str | None = None, one_row_per_id: bool = False
) -> Rows:
    return rows_of(read_sheet(path, schema), schema, labels, person=person, one_row_per_id=one_row_per_id)


def rows_of(
    sheet: Sheet, schema: Schema, labels: Sequence[str] = (), *, person: str | None = None, one_row_per_id: bool = False
) -> Rows:
    """Every column is read before any is refused, so that one message has all that is wrong with the file."""
    path, values, notes, problems = sheet.path, dict[str, Floats](), list[str](), list[str]()
    owners, ids = sheet.cells[person].map(category_key) if person else None, list[str]()
    votes = None if owners is None else 1 / owners.map(owners.value_counts()).to_numpy(float)
    for name, column in schema.columns.items():
        try:
            if column.type != "id":
                values[name] = _within_bounds(sheet, schema, name, notes, votes)
            elif name == person or one_row_per_id:
                ids += [f"{name} {key}" for key in _checked_ids(sheet, schema, name, is_person=name == person)]
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    labelled = np.isfinite([np.zeros(len(sheet.cells)), *(values[label] for label in labels)]).all(0)
    if not labelled.any():
        raise InputError(f"{path}: no row has a value in the label column {' and '.join(map(repr, labels))}.")
    if not labelled.all():
        notes.append(f"{int((~labelled).sum())} rows without a {' or '.join(labels)} are left out")
    if notes:
        log.warning("%s: %s.", path, "; ".join(notes))
    cells = sheet.cells.iloc[np.flatnonzero(labelled)]
    people = number_people(map(category_key, cells[person])) if person else None
    return Rows(cells, {name: column[labelled] for name, column in values.items()}, people, number_people(ids))


def for_learning(rows: Rows, schema: Schema, labels: Sequence[str]) -> TensorRecords:
    columns = [(schema.columns[label], rows.values[label]) for label in labels]
    targets = np.stack([values if c.type == "category" else _scaled(c, values) for c, values in columns], 1)
    kind = torch.int64 if columns[0][0].type == "category" else torch.float32
    inputs = encode(schema.inputs(labels), rows.values)
    return TensorRecords(inputs, torch.from_numpy(targets).to(kind).squeeze(1), owners=rows.people, ids=rows.ids)


def for_counting(rows: Rows) -> TensorRecords:
    """Each record's inputs are its values as they are, in the schema's order. It has no target."""
    values = torch.from_numpy(np.stack(list(rows.values.values()), 1))
    return TensorRecords(values, torch.zeros(len(values), dtype=torch.int64), owners=rows.people)


def encode(columns: Mapping[str, Column], values: Mapping[str, Floats]) -> torch.Tensor:
    return torch.from_numpy(np.hstack([_encode(column, values[name]) for name, column in columns.items()]))


def _encode(column: Column, values: Floats) -> NDArray[np.float32]:
    if column.type == "category":
        return np.asarray(values[:, None] == np.arange(column.width), np.float32)
    return np.stack([np.nan_to_num(_scaled(column, values)), np.isnan(values)], axis=1).astype(np.float32)


def _scaled(column: Column, values: Floats) -> Floats:
    low, high = column.bounds
    return (2 * values - low - high) / (high - low)


def _within_bounds(sheet: Sheet, schema: Schema, name: str, notes: list[str], votes: Floats | None) -> Floats:
    column, values = schema.columns[name], read_column(sheet, schema, name, votes)
    if values.unreadable:
        notes.append(f"{values.unreadable} unknown or unreadable in {name} count as missing")
    if column.type == "category":
        return values.numbers
    low, high = column.bounds
    if outside := int(((values.numbers < low) | (values.numbers > high)).sum()):
        notes.append(f"{outside} outside the bounds of {name} are clamped")
    return values.numbers.clip(low, high)


def _checked_ids(sheet: Sheet, schema: Schema, name: str, *, is_person: bool) -> set[str]:
    ids = sheet.cells[name].map(category_key)
    is_gap = ids.isin(GAPS | set(map(category_key, (*schema.missing, *schema.columns[name].missing))))
    if is_person and is_gap.any():
        raise InputError(
            f"{sheet.path}, row {ids.index[is_gap][0]}: column {name!r} is empty, so the row's person is not known "
            "and cannot be protected. Fill it in, or remove the row."
        )
    if not is_person and (repeated := ids[ids.duplicated() & ~is_gap]).size:
        raise InputError(
            f"{sheet.path}, row {repeated.index[0]}: the id in column {name!r} occurs more than once, and the privacy "
            f'guarantee covers one row, not one person\'s several. Cover each person with privacy.unit = "{name}", '
            'or accept that with privacy.unit = "row". With no job file, the option is --unit.'
        )
    return set(ids[~is_gap])
