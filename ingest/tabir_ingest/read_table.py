"""Finds a schema's columns in a CSV, TSV, Parquet or xlsx file."""

import re
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tabir_core.data.schema import Column, Schema, column_key
from tabir_core.errors import InputError
from tabir_ingest.amounts import CURRENCY, split_amount
from tabir_ingest.limits import check_columns
from tabir_ingest.table_files import SPACES, Reading, Row, reading_table, readings_of
from tabir_ingest.write_table import as_written

HEADER_WITHIN = 50
TOTALS = {"total", "totals", "grand_total", "sum"}
DECIMAL_COMMA = re.compile(rf"^[+-]?({CURRENCY} ?)?[+-]?[\d.]+,(\d\d?|\d{{4,}})(\s?{CURRENCY})?$", re.MULTILINE)
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]\d+)?")


@dataclass(frozen=True)
class Sheet:
    """The cells of the schema's columns as text, indexed by their row in the file.

    Attributes:
        may_use_decimal_commas: Whether semicolons separate the cells. They do where the comma is a decimal mark, so
            `1.250` may then be over a thousand.
        shows_decimal_commas: Whether a cell such as `1,5` suggests the same.
    """

    path: Path
    cells: pd.DataFrame
    may_use_decimal_commas: bool
    shows_decimal_commas: bool = False


class Header(NamedTuple):
    """A table's column names, whether the file has them or they were made up, and the label's name among them."""

    names: list[str]
    in_file: bool
    label: str | None


class _Start(NamedTuple):
    """Where a reading's table starts: how many of the schema's columns that row has, and how many rows are above it."""

    columns_found: int
    rows_above: int
    reading: Reading


def read_sheet(path: Path, schema: Schema, optional: Collection[str] = ()) -> Sheet:
    """Reads the schema's columns. A file with a header may lack the `optional` ones."""
    with reading_table(path):
        readings = readings_of(path)
        if not schema.header and _is_punctuated(readings):
            readings = [reading for reading in readings if reading.separator != SPACES]
        # In a tie the first wins, so spaces separate the cells only where nothing else does as well.
        starts = [_best_start(reading, schema) for reading in readings]
        score, start, reading = max(starts, key=lambda each: each.columns_found)
        is_whole = score >= len(schema.columns) - (len(optional) if schema.header else 0)
        if reading.separator is None and is_whole and sum(each.columns_found == score for each in starts) > 1:
            raise InputError(f"{path}: several worksheets hold the schema's columns. Keep one.")
        rows = [(line, row) for line, row in enumerate(reading.rows(True), 1) if line > start and "".join(row).strip()]
    if not rows:
        raise InputError(f"{path} has no rows.")
    first = rows[0][1]
    check_columns(path, len(first))
    wanted = {column_key(name) for name in schema.columns}
    header = _header_keys(first, wanted)
    if schema.header or set(header) >= wanted:
        positions = _positions(path, header, schema, optional)
        rows = [(line, row) for line, row in rows if row != first]  # files joined end to end repeat their header
    elif score < len(schema.columns):
        raise InputError(
            f"{path} has no row with the schema's {len(schema.columns)} columns. With header = false, a file must "
            "have exactly those columns, in order, separated by commas, semicolons, tabs or spaces."
        )
    else:
        positions = {name: position for position, name in enumerate(schema.columns)}
    if reading.separator is None and schema.header:
        named = max(position for position, key in enumerate(header) if key) + 1
        rows = [(line, row) for line, row in rows if "".join(row[:named]).strip()]  # not a note beside the table
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
    last = column_key(rows[-1][1][0])
    if last in TOTALS and all(column_key(row[0]) != last for _, row in rows[:-1]):
        raise InputError(f"{path}, row {rows[-1][0]} looks like a total, not a record. Remove it.")
    width = len(first) if schema.header else len(positions)
    if reading.separator == SPACES:
        _check_widths_between_spaces(path, rows, width)
    else:
        _check_widths(path, rows, max(positions.values()) + 1, width)
    columns = {
        name: _without_apostrophes([row[position].strip() for _, row in rows], schema.columns[name])
        for name, position in positions.items()
    }
    cells = pd.DataFrame(columns, index=[line for line, _ in rows], dtype=object)
    numbers = (own for name, own in columns.items() if reading.separator and schema.columns[name].type != "category")
    return Sheet(path, cells, reading.separator == ";", any(DECIMAL_COMMA.search("\n".join(own)) for own in numbers))


def find_header(path: Path, label: str | None) -> Header:
    """Finds the column names of a table that has no schema yet, and the label's among them."""
    with reading_table(path):
        readings = readings_of(path)
        starts = [_first_rows(reading) for reading in readings if reading.separator != SPACES]
        spaced = next((_first_rows(reading) for reading in readings if reading.separator == SPACES), [])
    starts.sort(key=_evenness, reverse=True)
    # Rows that hold no other separator could also be one column of phrases, but not if a part of each is a number.
    if _width(starts[0]) <= 1 and _has_column_of_numbers(spaced):
        starts.insert(0, spaced)
    check_columns(path, _width(starts[0]))

    if label:
        headers = [names for rows in starts for names in _possible_headers(rows)]
        if _is_even(spaced):
            headers += [names for names in _possible_headers(spaced) if _is_header_between_spaces(names, spaced)]
        for names in headers:
            named = [name for name in names if column_key(name) == column_key(label)]
            if named and not named[0].isdecimal():
                return Header(_checked_names(path, names), True, named[0])
    if not (first := next(iter(_possible_headers(starts[0])), None)):
        raise InputError(f"{path} has no rows.")
    has_header = not any(map(_is_number, first[:1] + first[1:][: len(first) // 2]))
    names = _checked_names(path, first) if has_header else [f"column_{place + 1}" for place in range(_width(starts[0]))]
    if label is None:
        return Header(names, has_header, None)
    if not has_header and (numbered := f"column_{label.removeprefix('column_')}") in names:
        return Header(names, False, numbered)
    hint = (
        f"Its columns are {', '.join(names):.400}."
        if has_header
        else f"It has no header, so give a number from 1 to {len(names)}."
    )
    raise InputError(f"{path} has no column {label!r}. {hint}")


def _first_rows(reading: Reading) -> list[Row]:
    return [row for row in islice(reading.rows(False), 2 * HEADER_WITHIN) if "".join(row).strip()]


def _width(rows: list[Row]) -> int:
    """Returns the commonest number of cells in a row."""
    return statistics.mode(map(len, rows[::-1])) if rows else 0


def _evenness(rows: list[Row]) -> tuple[bool, float, int]:
    """Scores how evenly a reading splits the rows. A wrong separator leaves them whole, or cuts them unevenly."""
    width = _width(rows)
    return width > 1, round(sum(len(row) == width for row in rows) / max(1, len(rows)), 1), width


def _is_even(rows: list[Row]) -> bool:
    is_split, share, _ = _evenness(rows)
    return is_split and share > 0.5


def _is_punctuated(readings: list[Reading]) -> bool:
    """Returns whether a separator other than spaces splits most rows."""
    return any(_width(_first_rows(reading)) > 1 for reading in readings if reading.separator not in (None, SPACES))


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(split_amount(cell).number))


def _has_column_of_numbers(rows: list[Row]) -> bool:
    width = _width(rows)
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return width > 1 and any(2 * sum(map(_is_number, column)) >= len(rows) for column in columns)


def _is_header_between_spaces(names: list[str], rows: list[Row]) -> bool:
    """Tests whether spaces separate these names. In `age, blood pressure, outcome` they only follow the separators."""
    return len(names) == _width(rows) and not re.search("[,;|]", "".join(names))


def _possible_headers(rows: list[Row]) -> list[list[str]]:
    """Returns the names in each of the first rows that fills most of the columns in use."""
    in_use = {position for row in rows for position, cell in enumerate(row) if cell.strip()}
    width = min(_width(rows), len(in_use))
    filled = ([as_written(cell.strip()) for cell in row if cell.strip()] for row in rows[:HEADER_WITHIN])
    return [names for names in filled if 2 * len(names) > width]


def _checked_names(path: Path, names: list[str]) -> list[str]:
    """Returns the column names, after refusing too many or repeated ones."""
    check_columns(path, len(names))
    _refuse_repeated_names(path, names, list(map(column_key, names)))
    return names


def _best_start(reading: Reading, schema: Schema) -> _Start:
    """Finds the likeliest first row of the table under one reading."""
    wanted = {column_key(name) for name in schema.columns}

    def score(row: Row) -> int:
        if schema.header:
            return len(wanted.intersection(_header_keys(row, wanted)))
        is_title = len(wanted) > 2 and not "".join(row[1:]).strip()
        fits = len(row) >= len(wanted) and not "".join(row[len(wanted) :]).strip()
        return len(wanted) if fits and not is_title else 0

    best = _Start(0, 0, reading)
    for above, row in enumerate(islice(reading.rows(False), HEADER_WITHIN)):
        if (found := score(row)) > best.columns_found:
            best = _Start(found, above, reading)
        if best.columns_found == len(wanted):
            break
    return best


def _header_keys(row: Row, wanted: set[str]) -> list[str]:
    """Returns each cell's `column_key`, without the apostrophes that Tabir writes unless the schema's name has them."""
    keys = {cell: column_key(cell) for cell in set(row)}
    keys |= {cell: column_key(as_written(cell)) for cell, key in keys.items() if "'" in cell and key not in wanted}
    return [keys[cell] for cell in row]


def _without_apostrophes(cells: list[str], column: Column) -> list[str]:
    """Removes the apostrophes that Tabir writes before formulas, unless a listed category has them."""
    listed = column.codes if column.type == "category" else {}
    bare = {cell: as_written(cell) for cell in set(cells) if "'" in cell and column.key(cell) not in listed}
    return [bare.get(cell, cell) for cell in cells] if bare else cells


def _positions(path: Path, header: list[str], schema: Schema, optional: Collection[str]) -> dict[str, int]:
    """Maps the schema's columns to their positions in the header, and refuses missing or repeated ones."""
    places = {key: position for position, key in enumerate(header)}
    present = {name: places[key] for name in schema.columns if (key := column_key(name)) in places}
    if lacking := [name for name in schema.columns if name not in present and name not in optional]:
        hint = " If the file has no header, put header = false in the schema." if not present else ""
        if present and all(schema.columns[name].type == "id" for name in lacking):
            hint = " If these records have no ids, add the column and leave it blank."
        raise InputError(f"{path} lacks the schema's column {', '.join(map(repr, lacking[:10]))}.{hint}")
    _refuse_repeated_names(path, schema.columns, header)
    return present


def _refuse_repeated_names(path: Path, names: Collection[str], header_keys: list[str]) -> None:
    counts = Counter(header_keys)
    if twice := [name for name in names if counts[column_key(name)] > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}. Rename or remove one.")


def _check_widths(path: Path, rows: list[tuple[int, Row]], fewest: int, most: int) -> None:
    for line, row in rows:
        if len(row) < fewest or "".join(row[most:]).strip():
            raise InputError(
                f"{path}, row {line} has {len(row)} cells where {most} are expected. "
                "Remove the row if it is a note, or put quotes around a cell that holds the separator."
            )


def _check_widths_between_spaces(path: Path, rows: list[tuple[int, Row]], width: int) -> None:
    """Refuses a row of another width: an empty cell leaves no trace between spaces, and would shift the later ones."""
    for line, row in rows:
        if len(row) != width:
            raise InputError(
                f"{path}, row {line} has {len(row)} cells between spaces where {width} are expected. "
                "Write NA in an empty cell, and put quotes around a cell that holds a space."
            )
