"""What would keep a result from being written is found before anything is spent on it."""

import shutil
from types import SimpleNamespace

import pytest

from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_tasks.synthesis import writing
from tabir_tasks.synthesis.gan import writing as image_writing


def schema_of(name="kind", value="b"):
    return Schema.model_validate({"columns": {name: {"type": "category", "values": ["a", value]}}})


@pytest.mark.parametrize(
    ("module", "name"),
    [(writing, "t.csv"), (writing, "t.parquet"), (writing, "t.xlsx"), (image_writing, "i.npz"), (image_writing, "i")],
)
def test_too_many_rows_and_too_long_a_name(tmp_path, module, name):
    module.check_destination(tmp_path / name, 1_000_000)
    with pytest.raises(InputError, match="not 1,000,000,000,000"):
        module.check_destination(tmp_path / name, 10**12)
    with pytest.raises(InputError, match="Choose a shorter one"):
        module.check_destination(tmp_path / ("n" * 300 + name), 1)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (schema_of(name="a\x1bb"), "control character"),
        (schema_of(value="a\x07b"), "control character"),
        (schema_of(value="b" * 40_000), "32,767 characters"),
    ],
)
def test_text_that_a_worksheet_cannot_hold(tmp_path, schema, message):
    writing.check_destination(tmp_path / "t.csv", None, schema)
    with pytest.raises(InputError, match=f"{message}.*Write a .csv"):
        writing.check_destination(tmp_path / "t.xlsx", None, schema)


def test_a_table_that_cannot_fit_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1 << 30, free=1 << 20))
    with pytest.raises(InputError, match="needs 9 MiB or more, and its disk has 1 MiB free"):
        writing.check_destination(tmp_path / "new/t.csv", 10**7, schema_of())


def test_a_folder_in_the_place_of_the_contact_sheet(tmp_path):
    (tmp_path / "i-sheet.png").mkdir()
    with pytest.raises(InputError, match="contact sheet"):
        image_writing.check_destination(tmp_path / "i.npz", 1)
