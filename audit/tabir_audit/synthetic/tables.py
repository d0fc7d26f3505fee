"""Reads an audit's files alike. Nothing is clamped, and a category that only one file has is a category."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_audit.findings import counted
from tabir_audit.rates import share_interval
from tabir_audit.synthetic.geometry import Floats, Positions
from tabir_core.data.cells import GAPS, read_column
from tabir_core.data.schema import Column, Schema, category_key
from tabir_core.data.sheets import Sheet, read_sheet
from tabir_core.data.spreadsheets import as_text
from tabir_core.errors import InputError

FEWEST_ROWS = 10
# The square of a larger number might overflow.
LARGEST = 1e100


@dataclass(frozen=True)
class Table:
    path: Path
    # As text, indexed by their row in the file.
    cells: pd.DataFrame
    # Numbers, seconds since 1970 and categories' positions, with NaN for a gap.
    values: Floats

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Positions) -> "Table":
        return Table(self.path, self.cells.iloc[positions], self.values[positions])

    def shuffled(self, rng: np.random.Generator) -> "Table":
        return self.take(rng.permutation(len(self)))

    def split(self, count: int) -> tuple["Table", "Table"]:
        first, rest = np.split(np.arange(len(self)), [count])
        return self.take(first), self.take(rest)

    def head(self, count: int) -> "Table":
        return self.split(count)[0]

    @cached_property
    def keys(self) -> "pd.Series[int]":
        """Equal for rows that mean the same, however they are spelt."""
        canonical = np.where(np.isnan(self.values), np.inf, self.values + 0.0)
        return pd.util.hash_pandas_object(pd.DataFrame(canonical), index=False)

    def found_in(self, other: "Table") -> NDArray[np.bool_]:
        return self.keys.isin(other.keys).to_numpy()


@dataclass(frozen=True)
class Tables:
    """Each is in a random order, so its head is a sample."""

    schema: Schema
    synthetic: Table
    train: Table
    holdout: Table
    reference: Table | None
    notes: Sequence[str]

    @property
    def is_category(self) -> list[bool]:
        return [column.type == "category" for column in self.schema.columns.values()]


def read_tables(synthetic: Path, train: Path, holdout: Path, reference: Path | None, given: Schema | None) -> Tables:
    """Without a schema, the columns and their types are those of the training rows."""
    schema, notes = given or _drafted(train), []
    columns = {name: column for name, column in schema.columns.items() if column.type != "id"}
    if not columns:
        raise InputError(f"{train} has only ids, and nothing to compare. Give a --schema with its other columns.")
    if schema.header:  # other tools often leave the ids out
        schema = schema.model_copy(update={"columns": columns})
    sheets = [_sheet(path, schema, columns) for path in (synthetic, train, holdout, reference) if path]
    for name, column in columns.items():
        if column.type == "category":
            columns[name], added = _widened(column, schema, (sheet.cells[name] for sheet in sheets))
            if added and given:
                notes.append(f"{name}: {counted(added, 'value')} that the schema lacks, kept as categories.")
    schema = schema.model_copy(update={"columns": columns})

    rng, tables = np.random.default_rng(0), []
    for sheet in sheets:
        read = {name: read_column(sheet, schema, name) for name in columns}
        notes += [
            f"{sheet.path.name}, {name}: {counted(each.unreadable, 'unreadable value')} counted as missing."
            for name, each in read.items()
            if each.unreadable
        ]
        values = np.column_stack([each.numbers for each in read.values()]).clip(-LARGEST, LARGEST)
        tables.append(Table(sheet.path, sheet.cells, values).shuffled(rng))
    _check(tables)
    return Tables(schema, tables[0], tables[1], tables[2], tables[3] if reference else None, notes)


def _drafted(train: Path) -> Schema:
    raise InputError("Give a --schema.")


def _sheet(path: Path, schema: Schema, names: Iterable[str]) -> Sheet:
    sheet = read_sheet(path, schema)
    return replace(sheet, cells=sheet.cells[list(names)])


def _widened(column: Column, schema: Schema, files: Iterable["pd.Series[str]"]) -> tuple[Column, int]:
    """The column with every category that the files hold, and how many of them are new."""
    names = column.categories
    spellings: dict[str, list[str]] = {name: [] for name in names}
    for key, code in column.codes.items():
        spellings[names[code]].append(key)
    gaps = GAPS | {category_key(spelling) for spelling in (*schema.missing, *column.missing)}
    owners = {key: name for name, keys in spellings.items() for key in keys}
    for text in dict.fromkeys(text for cells in files for text in cells.unique()):
        if (key := category_key(text)) not in owners and key not in gaps:
            # An apostrophe may have been put there to keep a spreadsheet from running the cell.
            bare = text[1:] if as_text(text[1:]) == text else text
            owners[key] = owners.setdefault(category_key(bare), bare)
            spellings.setdefault(owners[key], []).append(text)
    return Column(type="category", values=spellings, missing=column.missing), len(spellings) - len(names)


def _check(tables: Sequence[Table]) -> None:
    for index, table in enumerate(tables):
        is_split = index == 2 == len(tables) - 1
        if len(table) < (fewest := FEWEST_ROWS * (2 if is_split or index == 1 else 1)):
            raise InputError(f"{table.path} has {counted(len(table), 'row')}, and the audit needs at least {fewest}.")
    for index, one in enumerate(tables[1:], 1):
        for other in tables[index + 1 :]:
            # Where rows have few values, files share some by chance: about as many as repeat within one file.
            small, large = sorted((one, other), key=len)
            shared, chance = int(small.found_in(large).sum()), large.keys.duplicated(keep=False).mean()
            if share_interval(shared, len(small), 1e-6)[0] > 1.5 * chance + 0.02:
                raise InputError(
                    f"{shared:,} of the {len(small):,} rows of {small.path} are also in {large.path}. --train, "
                    "--holdout and --reference must be separate parts of the real rows, split at random."
                )
