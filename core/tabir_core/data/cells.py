"""What the cells of one column mean: a number, a moment or a category's position, with NaN for none."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_core.data.schema import Column, Schema, category_key
from tabir_core.data.sheets import Sheet
from tabir_core.errors import InputError

Floats = NDArray[np.float64]

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "."}
MOST_UNREADABLE = 0.05


@dataclass(frozen=True)
class Values:
    numbers: Floats
    unreadable: int


def read_column(sheet: Sheet, schema: Schema, name: str) -> Values:
    column, cells = schema.columns[name], sheet.cells[name]
    which, distinct = pd.factorize(cells)
    texts = [str(text) for text in distinct]
    keys = [category_key(text) for text in texts]
    known = column.codes if column.type == "category" else {}
    gaps = (GAPS - known.keys()) | {category_key(spelling) for spelling in (*schema.missing, *column.missing)}
    is_gap = np.array([key in gaps for key in keys])

    def locate(position: int) -> str:
        row = cells.index[int(np.argmax(which == position))]
        return f"{sheet.path}, row {row}, column {name!r}: {texts[position]!r:.60}"

    if column.type == "category":
        readings = [np.array([known.get(key, np.nan) for key in keys], dtype=float)]
    elif column.type == "datetime":
        readings = _moments(texts, column)
    else:
        readings = _numbers(texts, sheet.may_use_decimal_commas)
    readings = _likeliest([np.where(is_gap, np.nan, reading) for reading in readings], column)
    if (disputed := np.flatnonzero(~np.isclose(readings[0], readings[-1], rtol=0, atol=0, equal_nan=True))).size:
        fix = (
            'give the column a format in the schema, such as format = "%d/%m/%Y"'
            if column.type == "datetime"
            else "save the file with commas between cells, a decimal point and no thousands separators"
        )
        raise InputError(f"{locate(disputed[0])} can be read in two ways. To settle it, {fix}.")
    unreadable = np.isnan(readings[0]) & ~is_gap
    count = int(unreadable[which].sum())
    if count > MOST_UNREADABLE * len(cells):
        wanted = f"one of {', '.join(column.categories):.200}" if known else f"of type {column.type}"
        raise InputError(
            f"{locate(int(np.argmax(unreadable)))} is not {wanted}, and {count} of the {len(cells)} rows are like it. "
            "Mend the file, or add the spelling to the schema (to `missing`, if it means no value)."
        )
    return Values(readings[0][which], count)


def _likeliest(readings: list[Floats], column: Column) -> list[Floats]:
    """A column is spelled one way throughout. Keeps the readings that explain most of it, within its bounds."""
    if len(readings) == 1:
        return readings
    low, high = column.bounds
    merits = [(int(np.isfinite(r).sum()), bool(((r >= low) & (r <= high))[np.isfinite(r)].all())) for r in readings]
    return [reading for reading, merit in zip(readings, merits, strict=True) if merit == max(merits)]


def _numbers(texts: list[str], may_use_decimal_commas: bool) -> list[Floats]:
    marks = ".," if may_use_decimal_commas or any("," in text for text in texts) else "."
    return [_numbers_with(mark, texts) for mark in marks]


def _numbers_with(mark: str, texts: list[str]) -> Floats:
    group = "[" + (",.".replace(mark, "")) + r"\s'\u2019]"
    point = re.escape(mark)
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = re.compile(rf"[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?")
    signed = (text.replace("\N{MINUS SIGN}", "-") for text in texts)
    values: Floats = np.array(
        [float(re.sub(group, "", t).replace(mark, ".")) if number.fullmatch(t) else np.nan for t in signed]
    )
    values[np.isinf(values)] = np.nan
    return values


def _moments(texts: list[str], column: Column) -> list[Floats]:
    def seconds(spelling: str, *, dayfirst: bool = False) -> Floats:
        with warnings.catch_warnings(action="ignore"):
            moments = pd.to_datetime(pd.Series(texts), format=spelling, dayfirst=dayfirst, errors="coerce", utc=True)
        return (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(dtype=float)

    iso = seconds("ISO8601")
    if column.format:
        return [np.where(np.isnan(given := seconds(column.format)), iso, given)]
    if np.isfinite(iso).all():
        return [iso]
    # pandas swaps day and month where the order asked for is impossible, which here is evidence against that order.
    parts = pd.Series(texts).str.extract(r"^(\d{1,2})[./-](\d{1,2})[./-]").astype(float).to_numpy()
    has_date = np.array([len(re.findall(r"\d+|[^\W\d]{3,}", text)) >= 3 for text in texts])
    return [
        np.where(np.isfinite(iso), iso, np.where(has_date & ~(month > 12), seconds("mixed", dayfirst=dayfirst), np.nan))
        for dayfirst, month in ((False, parts[:, 0]), (True, parts[:, 1]))
    ]
