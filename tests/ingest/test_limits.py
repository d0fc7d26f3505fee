"""Small files that would unpack to far more than a machine holds."""

import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from support.commands import tabir
from support.jobs import write_job
from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.toml import read_toml, validate
from tabir_ingest import limits
from tabir_ingest.arrays import from_arrays
from tabir_ingest.drafting import draft_schema
from tabir_ingest.read_table import read_sheet

SCHEMA = Schema.model_validate({"columns": {"a": {"type": "id"}, "b": {"type": "id"}}})
ROWS = [[number, "xy"[number % 2]] for number in range(10)]


def workbook(path, **cells):
    book = openpyxl.Workbook()
    for row in [["a", "b"], *ROWS]:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    return path


def test_a_workbook_with_a_stray_far_cell_is_refused_by_its_place(tmp_path):
    with pytest.raises(InputError, match=r"reaches column XFD and row 1048576.*Delete any stray cells"):
        read_sheet(workbook(tmp_path / "t.xlsx", XFD1048576="x"), SCHEMA)


@pytest.mark.parametrize("place", ["XFD3", "H900"])
def test_a_note_beside_the_table_is_no_record(tmp_path, place):
    path = workbook(tmp_path / "t.xlsx", **{place: "checked"})

    assert read_sheet(path, SCHEMA).cells.to_numpy().tolist() == [[str(a), b] for a, b in ROWS]
    assert list(draft_schema(path, "b").schema.columns) == ["a", "b"]


def test_a_workbook_that_unpacks_too_far(tmp_path):
    with zipfile.ZipFile(path := workbook(tmp_path / "t.xlsx"), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * (17 << 20))
    with pytest.raises(InputError, match=r"unpacks to more than 16 MiB.*as CSV"):
        read_sheet(path, SCHEMA)


def test_a_parquet_file_with_too_many_cells_for_its_size(tmp_path):
    zeros = pa.repeat(False, 2_000_000)
    parquet.write_table(pa.table({"a": zeros, "b": zeros}), tmp_path / "t.parquet", compression="zstd")
    with pytest.raises(InputError, match="has 4,000,000 cells, and a file of its size may have 3,000,000"):
        read_sheet(tmp_path / "t.parquet", SCHEMA)


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_parquet_file_that_repeats_a_long_text(tmp_path, monkeypatch, store_schema):
    monkeypatch.setattr(limits, "max_unpacked_bytes", lambda size: 8 << 20)
    texts = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["x" * 100_000])
    parquet.write_table(pa.table({"a": texts, "b": texts}), tmp_path / "t.parquet", store_schema=store_schema)
    with pytest.raises(InputError, match="unpacks to more than 8 MiB"):
        read_sheet(tmp_path / "t.parquet", SCHEMA)


def arrays_of_headers_alone(path, shape, compression=zipfile.ZIP_DEFLATED):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    return path


@pytest.mark.parametrize(
    ("shape", "compression", "message"),
    [
        ((10**12, 8), zipfile.ZIP_DEFLATED, r"x.npy claims the shape \(1000000000000, 8\), but holds 128 bytes"),
        ((10**12, 0), zipfile.ZIP_DEFLATED, "unpacks to more than 1,024 MiB"),
        ((0, 8), zipfile.ZIP_BZIP2, "another method than deflate"),
    ],
)
def test_arrays_are_judged_by_their_headers(tmp_path, shape, compression, message):
    with pytest.raises(InputError, match=message):
        from_arrays(arrays_of_headers_alone(tmp_path / "a.npz", shape, compression))


def test_arrays_beyond_the_free_size_are_read_only_if_their_file_is_large_too(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.max_unpacked_bytes, "__defaults__", (1 << 20,))
    arrays = {"x": np.zeros((1000, 200), np.int8), "y": np.zeros(1000, np.int8)}
    np.savez(tmp_path / "plain.npz", **arrays)
    np.savez_compressed(tmp_path / "packed.npz", **arrays)

    assert from_arrays(tmp_path / "plain.npz").inputs.shape == (1000, 200)
    with pytest.raises(InputError, match=r"unpacks to more than 1 MiB.*numpy.savez"):
        from_arrays(tmp_path / "packed.npz")


def test_50000_columns_are_refused_in_a_file_and_in_a_schema(tmp_path):
    names = [f"c{number}" for number in range(50_000)]
    (tmp_path / "t.csv").write_text(",".join(names) + "\n" + ",".join("1" * 50_000))
    result = tabir("init", tmp_path / "study", "--data", tmp_path / "t.csv", "--label", "c7")

    assert (result.status, "has 50,000 columns, and a table may have 25,000" in result.err) == (2, True)
    with pytest.raises(InputError, match="has 50,000 columns"):
        read_sheet(tmp_path / "t.csv", Schema.model_validate({"columns": {"c7": {"type": "id"}}}))
    with pytest.raises(InputError, match="columns: a table may have 25,000 columns, not 50,000"):
        validate(Schema, {"columns": {name: {"type": "id"} for name in names}}, "schema.toml")


def test_a_workbooks_cells_are_spelt_as_pandas_reads_them(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2.5, None, 1e20], "b": [True, "#DIV/0!", pd.Timestamp("2020-01-02"), "x"]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    expected = pd.read_excel(tmp_path / "t.xlsx", dtype=object, na_filter=False).fillna("").map(str)

    assert read_sheet(tmp_path / "t.xlsx", SCHEMA).cells.to_numpy().tolist() == expected.to_numpy().tolist()


TOO_DEEP = {
    "a dotted key": "a." * 40_000 + "a = 1",
    "a quoted key": '"a=#" . ' * 10_000 + "a = 1",
    "a table": "[" + "a." * 40_000 + "a]",
    "lists": "a = " + "[" * 40 + "]" * 40,
    "keys in tables": "a = " + "{a.a.a.a.a.a.a.a = " * 8 + "1" + "}" * 8,
}


@pytest.mark.parametrize("name", TOO_DEEP)
def test_toml_that_nests_too_deep(tmp_path, name):
    (tmp_path / "deep.toml").write_text(TOO_DEEP[name])
    with pytest.raises(InputError, match=r"deep.toml nests keys or lists more than 32 deep"):
        read_toml(tmp_path / "deep.toml")
    with pytest.raises(InputError, match=r"--set model.args.a nests keys"):
        Job.load(write_job(tmp_path), [f"model.args.a=1\n{TOO_DEEP[name]}"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.args." + "a." * 40_000 + "a=1", "more than 32 deep"),
        ("training.rounds=" + "9" * 5000, "too large"),
        ("training.rounds=0x" + "f" * 5000, "too large"),
        ("model.args.a=[" + "[]," * 500_000 + "]", "more than 500,000 tables"),
    ],
    ids=["key", "decimal", "hexadecimal", "lists"],
)
def test_overrides_beyond_the_limits(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        Job.load(write_job(tmp_path), [override])


def test_dots_in_strings_comments_and_numbers_are_no_nesting(tmp_path):
    dots = "a." * 99
    text = f'''# {dots}\na = "\\"{dots}"\nb = '{dots}'\nc = """\n"{dots}""""\nd = [{"1.5, " * 99}]'''
    (tmp_path / "dots.toml").write_text(text)

    assert read_toml(tmp_path / "dots.toml") == {"a": f'"{dots}', "b": dots, "c": f'"{dots}"', "d": [1.5] * 99}
