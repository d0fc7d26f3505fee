"""Finds a schema's columns in a CSV, TSV, Parquet or xlsx file."""

import codecs
import csv
import io
import re
import statistics
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from tabir_core.data.schema import Schema, column_key
from tabir_core.errors import InputError
from tabir_core.storage import read_file

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
HEADER_WITHIN = 50
TOTALS = {"total", "totals", "grand_total", "sum"}
DECIMAL_COMMA = re.compile(r"^[+-]?[\d.]+,(\d\d?|\d{4,})$", re.MULTILINE)

Row = Sequence[str]


@dataclass(frozen=True)
class Sheet:
    """The cells of the schema's columns as text, indexed by their row in the file."""

    path: Path
    cells: pd.DataFrame
    # Semicolons separate cells where the comma is a decimal mark, so there `1.250` may be over a thousand.
    may_use_decimal_commas: bool
    # Whether a cell such as `1,5` casts the same doubt.
    shows_decimal_commas: bool = False


@dataclass(frozen=True)
class _Reading:
    """One way to see a file as rows: by one separator, or one worksheet."""

    # Given whether to insist on balanced quotes, which a wrong separator would break.
    rows: Callable[[bool], Iterable[Row]]
    separator: str | None = None


def read_sheet(path: Path, schema: Schema, optional: Collection[str] = ()) -> Sheet:
    """A file with a header may lack the `optional` columns."""
    with _reading(path):
        matches = [(*_best_start(reading, schema), reading) for reading in _readings(path)]
        score, start, reading = max(matches, key=lambda match: match[0])
        is_whole = score >= len(schema.columns) - len(optional) * schema.header
        if reading.separator is None and is_whole and sum(match[0] == score for match in matches) > 1:
            raise InputError(f"{path}: several worksheets hold the schema's columns. Keep one.")
        rows = [(line, row) for line, row in enumerate(reading.rows(True), 1) if line > start and "".join(row).strip()]
    if not rows:
        raise InputError(f"{path} has no rows.")
    first = rows[0][1]
    if schema.header or {column_key(cell) for cell in first} >= {column_key(name) for name in schema.columns}:
        positions = _positions(path, first, schema, optional)
        rows = [(line, row) for line, row in rows if row != first]  # files joined end to end repeat their header
    elif score < len(schema.columns):
        raise InputError(
            f"{path} has no row with the schema's {len(schema.columns)} columns. With header = false, a file must "
            "have exactly those columns, in order, separated by commas, semicolons or tabs."
        )
    else:
        positions = {name: position for position, name in enumerate(schema.columns)}
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
    last = [column_key(cell) for cell in rows[-1][1]]
    if last[0] in TOTALS and all(column_key(row[0]) != last[0] for _, row in rows[:-1]):
        raise InputError(f"{path}, row {rows[-1][0]} looks like a total, not a record. Remove it.")
    _check_widths(path, rows, max(positions.values()) + 1, len(first) if schema.header else len(positions))
    columns = {name: [row[position].strip() for _, row in rows] for name, position in positions.items()}
    cells = pd.DataFrame(columns, index=[line for line, _ in rows], dtype=object)
    numbers = (own for name, own in columns.items() if reading.separator and schema.columns[name].type != "category")
    return Sheet(path, cells, reading.separator == ";", any(DECIMAL_COMMA.search("\n".join(own)) for own in numbers))


def find_header(path: Path, label: str | None) -> tuple[list[str], bool, str | None]:
    """For a table with no schema yet: its columns' names, whether the file has them, and the label's among them."""
    with _reading(path):
        starts = [
            [row for row in islice(reading.rows(False), 2 * HEADER_WITHIN) if "".join(row).strip()]
            for reading in _readings(path)
        ]

    def width(rows: list[Row]) -> int:
        return statistics.mode(map(len, rows[::-1])) if rows else 0

    def names_in(row: Row) -> list[str]:
        return [cell.strip() for cell in row if cell.strip()]

    def evenness(rows: list[Row]) -> tuple[bool, float, int]:
        """A wrong separator leaves rows whole, or cuts them unevenly."""
        return width(rows) > 1, round(sum(len(row) == width(rows) for row in rows) / max(1, len(rows)), 1), width(rows)

    for rows in sorted(starts, key=evenness, reverse=True) if label else ():
        for names in map(names_in, rows[:HEADER_WITHIN]):
            named = [name for name in names if column_key(name) == column_key(label or "")]
            if named and 2 * len(names) > width(rows) and not named[0].isdecimal():
                return _distinct(path, names), True, named[0]
    rows = max(starts, key=evenness)
    if not (first := next((names_in(row) for row in rows if 2 * len(names_in(row)) > width(rows)), None)):
        raise InputError(f"{path} has no rows.")
    has_header = not any(re.fullmatch(r"[-+]?[\d.,]+", name) for name in first[:1] + first[1:][: len(first) // 2])
    names = _distinct(path, first) if has_header else [f"column_{place + 1}" for place in range(width(rows))]
    if label is None:
        return names, has_header, None
    if not has_header and (numbered := f"column_{label.removeprefix('column_')}") in names:
        return names, False, numbered
    hint = (
        f"Its columns are {', '.join(names):.400}."
        if has_header
        else f"It has no header, so give a number from 1 to {len(names)}."
    )
    raise InputError(f"{path} has no column {label!r}. {hint}")


def _distinct(path: Path, names: list[str]) -> list[str]:
    keys = Counter(map(column_key, names))
    if twice := next((name for name in names if keys[column_key(name)] > 1), None):
        raise InputError(f"{path} has more than one column named {twice!r}. Rename or remove one.")
    return names


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (csv.Error, ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from error


def _readings(path: Path) -> list[_Reading]:
    content = read_file(path)
    match path.suffix.lower():
        case ".parquet":
            frame = pd.read_parquet(io.BytesIO(content))
            frame = frame.reset_index(drop=not any(frame.index.names))
            return [_Reading(lambda _: [list(map(str, frame.columns)), *_as_text(frame)])]
        case ".xlsx":
            sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False)
            return [_Reading(partial(_as_text, sheet)) for sheet in sheets.values()]
    decoded = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1.0).best()
    if decoded is None:
        raise InputError(f"{path} is not text. Save the table as CSV (UTF-8), Parquet or xlsx.")
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    text = str(decoded) if decoded.encoding == "utf_16" else "".join(map(_decoded, lines))
    return [_Reading(partial(_split, text, separator), separator) for separator in SEPARATORS]


def _decoded(line: bytes) -> str:
    """Each line by itself, or one record's bytes could change how all the others are read."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


def _split(text: str, separator: str, strict: bool) -> Iterator[Row]:
    done = 0
    try:
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict):
            done += 1
            yield row
    except csv.Error as error:
        if strict:
            raise csv.Error(f"row {done + 1} has a quote that is not closed where its cell ends ({error})") from error


def _as_text(frame: pd.DataFrame, strict: bool = False) -> Iterator[Row]:
    def spell(cell: Any) -> str:
        return "" if pd.isna(cell) is True else str(cell)

    return ([spell(cell) for cell in row] for row in frame.itertuples(index=False))


def _best_start(reading: _Reading, schema: Schema) -> tuple[int, int]:
    """How many of the schema's columns the likeliest first row has, and how many rows stand above it."""
    wanted = {column_key(name) for name in schema.columns}

    def score(row: Row) -> int:
        if schema.header:
            return len(wanted & {column_key(cell) for cell in row})
        is_title = len(wanted) > 2 and not "".join(row[1:]).strip()
        fits = len(row) >= len(wanted) and not "".join(row[len(wanted) :]).strip()
        return len(wanted) if fits and not is_title else 0

    scores = [score(row) for row in islice(reading.rows(False), HEADER_WITHIN)] or [0]
    return max(scores), scores.index(max(scores))


def _positions(path: Path, header: Row, schema: Schema, optional: Collection[str]) -> dict[str, int]:
    keys = [column_key(cell) for cell in header]
    present = [name for name in schema.columns if column_key(name) in keys]
    if lacking := [name for name in schema.columns if name not in present and name not in optional]:
        hint = " If the file has no header, put header = false in the schema." * (not present)
        raise InputError(f"{path} lacks the schema's column {', '.join(map(repr, lacking[:10]))}.{hint}")
    if twice := [name for name in schema.columns if keys.count(column_key(name)) > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}. Rename or remove one.")
    return {name: keys.index(column_key(name)) for name in present}


def _check_widths(path: Path, rows: list[tuple[int, Row]], fewest: int, most: int) -> None:
    for line, row in rows:
        if len(row) < fewest or "".join(row[most:]).strip():
            raise InputError(
                f"{path}, row {line} has {len(row)} cells where {most} are expected. "
                "Remove the row if it is a note, or put quotes around a cell that holds the separator."
            )
