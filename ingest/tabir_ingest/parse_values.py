"""Parses the cells of one column into numbers, times or categories' positions, with NaN for a missing value."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_core.data.schema import Column, Schema, category_key
from tabir_core.errors import InputError
from tabir_ingest.amounts import split_amount
from tabir_ingest.dates import SEVERAL_CENTURIES, parse_dates
from tabir_ingest.read_table import Sheet

Floats = NDArray[np.float64]

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "."}
MOST_UNREADABLE = 0.05
# The minus sign, and the full-width minus, point and comma.
PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")
# In amounts of these, a comma before three digits separates thousands.
WRITTEN_WITH_A_POINT = {"$", "US$", "£", "¥"}


@dataclass(frozen=True)
class Values:
    """A parsed column, and how many of its cells were unreadable and so count as missing."""

    numbers: Floats
    unreadable: int


def declared_gaps(schema: Schema, column: Column) -> set[str]:
    """Returns the keys of the spellings that the schema lists as missing, for all columns or for this one."""
    return {category_key(spelling) for spelling in (*schema.missing, *column.missing)}


def read_column(sheet: Sheet, schema: Schema, name: str, votes: Floats | None = None) -> Values:
    """Parses one column, and refuses it if it is ambiguous or has too many unreadable cells.

    Args:
        votes: Each row's weight in choosing between two readings, where a person has several rows.
    """
    column, cells = schema.columns[name], sheet.cells[name]
    by_row, distinct = pd.factorize(cells)
    texts = [str(text) for text in distinct]
    keys = [column.key(text) for text in texts]
    known = column.codes if column.type == "category" else {}
    gaps = (GAPS - known.keys()) | declared_gaps(schema, column)
    is_gap = np.array([key in gaps for key in keys])

    def locate(position: int) -> str:
        row = cells.index[int(np.argmax(by_row == position))]
        return f"{sheet.path}, row {row}, column {name!r}: {texts[position]!r:.60}"

    if column.type == "category":
        values = np.array([known.get(key, np.nan) for key in keys], dtype=float)
    else:
        is_date = column.type == "datetime"
        one, other = readings(texts, column)
        one[is_gap] = other[is_gap] = np.nan
        if not is_date:
            _refuse_mixed_currencies(texts, np.isfinite(one) | np.isfinite(other), locate)
        disputed = np.isfinite(one) & np.isfinite(other) & (one != other)
        is_usual = not (is_date or sheet.may_use_decimal_commas)
        is_doubted = sheet.shows_decimal_commas or any(map(_may_have_a_decimal_comma, compress(texts, disputed)))
        chosen = _choose(one[by_row], other[by_row], column, is_usual, is_doubted, votes) if disputed.any() else 0
        if chosen is None:
            fix = (
                'give the column a format in the schema, such as format = "%d/%m/%Y"'
                if is_date
                else "save the file with commas between cells, a decimal point and no thousands separators"
            )
            raise InputError(f"{locate(int(np.argmax(disputed)))} can be read in two ways. To settle it, {fix}.")
        values = np.where(disputed, (one, other)[chosen], np.fmax(one, other))
        if (is_ambiguous := values == SEVERAL_CENTURIES).any():
            raise InputError(
                f"{locate(int(np.argmax(is_ambiguous)))} fits the column's bounds in two centuries. "
                "Write years with four digits, or narrow the bounds to a hundred years."
            )
    values[is_gap] = np.nan
    unreadable = np.isnan(values) & ~is_gap
    count = int(unreadable[by_row].sum())
    # Where other values are expected, only many of them and no known one mean a misread file.
    is_expected = column.others and (count < 50 or np.isfinite(values).any())
    if count > MOST_UNREADABLE * len(cells) and not is_expected:
        wanted = f"one of {', '.join(column.categories):.200}" if known else f"of type {column.type}"
        raise InputError(
            f"{locate(int(np.argmax(unreadable)))} is not {wanted}, and {count} of the {len(cells)} rows are like it. "
            "Mend the file, or add the spelling to the schema (to `missing`, if it means no value)."
        )
    return Values(values[by_row], count)


def readings(texts: list[str], column: Column) -> list[Floats]:
    """Parses the texts in both possible ways: with a decimal point and a decimal comma, or month and day first."""
    if column.type == "datetime":
        return parse_dates(texts, column)
    numbers = [split_amount(text.translate(PLAIN_SIGNS)).number for text in texts]
    return [_parse_numbers(mark, numbers) for mark in ".,"]


def _may_have_a_decimal_comma(text: str) -> bool:
    return "," in text and split_amount(text.translate(PLAIN_SIGNS)).currency not in WRITTEN_WITH_A_POINT


def _refuse_mixed_currencies(texts: list[str], is_number: NDArray[np.bool_], locate: Callable[[int], str]) -> None:
    first = None
    for position in np.flatnonzero(is_number).tolist():
        currency = split_amount(texts[position].translate(PLAIN_SIGNS)).currency
        first = first or currency
        if currency and currency != first:
            raise InputError(
                f"{locate(position)} is in {currency}, but an earlier row is in {first}. "
                "Convert the column to one currency."
            )


def _choose(
    one: Floats, other: Floats, column: Column, one_is_usual: bool, is_doubted: bool, votes: Floats | None
) -> int | None:
    """Chooses reading 0 or 1 for the cells that have two, going by the rows that make sense in only one.

    Between the two verdicts lies None, so no single row or person can change how the others are read.
    """
    low, high = column.bounds
    disputed = np.isfinite(one + other) & (one != other)
    must_be_whole = disputed & (column.type == "integer")
    fits_one, fits_other = ((x >= low) & (x <= high) & ~(must_be_whole & (x != x.round())) for x in (one, other))
    votes = np.ones(len(one)) if votes is None else votes
    for_one, for_other = (round(float(votes @ fit), 6) for fit in (fits_one & ~fits_other, fits_other & ~fits_one))
    enough = MOST_UNREADABLE * (votes @ disputed)
    if for_other <= MOST_UNREADABLE * for_one and ((one_is_usual and not is_doubted) or for_one > enough):
        return 0
    if for_one <= MOST_UNREADABLE * for_other and for_other > max(enough, one_is_usual):
        return 1
    return None


def _parse_numbers(mark: str, texts: list[str]) -> Floats:
    """Parses numbers whose decimal mark is `mark`, with NaN for text that is no finite number."""
    group = "[" + (",.".replace(mark, "")) + r"\s'\u2019]"
    point = re.escape(mark)
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = re.compile(rf"[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?")
    values = [float(re.sub(group, "", t).replace(mark, ".")) if number.fullmatch(t) else math.nan for t in texts]
    return np.array([value if math.isfinite(value) else math.nan for value in values])
