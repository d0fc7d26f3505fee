import io
from contextlib import suppress

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from support.jobs import PRIVATE, make_job
from tabir_core.data.schema import Column, Schema
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_ingest.encode_table import read_rows
from tabir_ingest.loading import load_records
from tabir_ingest.write_table import csv_bytes

SCHEMA = """
missing = ["unknown"]
[columns.patient]
type = "id"
[columns.dose]
type = "number"
min = 0
max = 2000
[columns.region]
type = "category"
values = ["NA", "Zürich", "007", "7"]
[columns.seen_on]
type = "datetime"
min = 2020-01-01
max = 2020-01-21
[columns.disease]
type = "category"
values = { no = [0], yes = [1, 2] }
"""
CLEAN = """\
patient,dose,region,seen_on,disease
a,1500.5,NA,2020-01-16,0
b,,Zürich,2020-01-01,2
c,250,007,,1
d,9000,7,2020-01-06,0
"""
# dose, dose missing; the four regions; date, date missing
INPUTS = [
    [0.5005, 0, 1, 0, 0, 0, 0.5, 0],
    [0, 1, 0, 1, 0, 0, -1, 0],
    [-0.75, 0, 0, 0, 1, 0, 0, 1],
    [1, 0, 0, 0, 0, 1, -0.5, 0],
]


def table_job(folder, schema=SCHEMA, label="disease", **tables):
    (folder / "schema.toml").write_text(schema, "utf-8")
    return make_job(folder, data={"schema": "schema.toml", "label": label, "shape": None, "classes": None}, **tables)


def read(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_records(table_job(folder, **options), folder / name)


def saved(method, **options):
    frame = pd.read_csv(
        io.StringIO(CLEAN), dtype={"region": str}, keep_default_na=False, na_values=[""], parse_dates=["seen_on"]
    )
    file = io.BytesIO()
    getattr(frame, method)(file, **options)
    return file.getvalue()


SEMICOLONS = CLEAN.replace(",", ";").replace("1500.5", "1.500,5")
VARIANTS = {
    "clean.csv": CLEAN,
    "windows.csv": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "legacy.csv": CLEAN.encode("cp1252"),
    "unicode.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas.csv": SEMICOLONS,
    "thousands.csv": CLEAN.replace("1500.5", '"1,500.5"'),
    "title and empty rows.csv": "Export, March\n\n" + CLEAN.replace("\nc,", "\n,,,,\n\nc,") + "\n\n",
    "letter case and spaces.CSV": CLEAN.upper().replace("SEEN_ON", "Seen On").replace(",", " , "),
    "gaps.csv": CLEAN.replace("b,,", "b,N/A,").replace("007,,", "007,Unknown,"),
    "codes as floats and names.csv": CLEAN.replace(",2\n", ",2.0\n").replace(",1\n", ",Yes\n"),
    "day first.csv": CLEAN.replace("2020-01-16", "16/01/2020").replace("2020-01-06", "06/01/2020"),
    "month first.csv": CLEAN.replace("2020-01-16", "1/16/2020").replace("2020-01-06", "1/6/2020"),
    "month names.csv": CLEAN.replace("2020-01-16", "16 Jan 2020").replace("2020-01-06", '"January 6, 2020"'),
    "reordered, with extras.csv": "\n".join(",".join(["x", *line.split(",")[::-1]]) for line in CLEAN.splitlines()),
    "joined.csv": CLEAN.replace("\nc,", f"\n{CLEAN.splitlines()[0]}\nc,"),
    "book.xlsx": saved("to_excel", startrow=2, startcol=1, index=False),
    "table.parquet": saved("to_parquet"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_as_people_save_it_gives_the_inputs_worked_out_by_hand(tmp_path, name):
    records = read(tmp_path, VARIANTS[name], name)

    assert_close(records.inputs, torch.tensor(INPUTS))
    assert records.targets.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("start", ["", "Exported today\n\n", "Exported today,,,,\n", CLEAN.splitlines(True)[0]])
def test_a_table_without_a_header(tmp_path, start):
    records = read(tmp_path, start + CLEAN.partition("\n")[2], schema="header = false\n" + SCHEMA)
    assert_close(records.inputs, torch.tensor(INPUTS))


def test_each_row_is_encoded_by_itself(tmp_path):
    header, *rows = CLEAN.splitlines(True)
    assert_close(torch.cat([read(tmp_path, header + row).inputs for row in rows]), torch.tensor(INPUTS))


@pytest.mark.parametrize(
    ("separator", "usual", "odd"),
    [
        (",", "1.037,NA,", '"2,5",NA,'),
        (";", "2.037,NA,", "1,NA,13/13/2020"),
        (",", "1,NA,05/01/2020", "1,NA,01/13/2020"),
    ],
)
def test_one_odd_row_never_changes_how_the_others_are_read(tmp_path, separator, usual, odd):
    rows = "".join([CLEAN.splitlines(True)[0], *[f"p,{usual},0\n"] * 100])
    before = read(tmp_path, rows.replace(",", separator)).inputs
    with suppress(InputError):
        assert_close(read(tmp_path, f"{rows}q,{odd},0".replace(",", separator)).inputs[:100], before)


def test_a_few_odd_values_are_counted_for_the_operator(tmp_path, caplog):
    rows = CLEAN + "".join(f"p{index},1,NA,,0\n" for index in range(30)) + "e,1,Mars,,1\nf,1,NA,,\n"
    records = read(tmp_path, rows)

    assert len(records) == 35
    assert not records.inputs[-1, 2:6].any()
    for note in ("1 outside the bounds of dose", "1 unknown or unreadable in region", "1 rows without a disease"):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("Zürich", "Bern"), "row 3, column 'region': 'Bern' is not one of NA, Zürich"),
        (CLEAN.replace("250", "250 mg"), "row 4, column 'dose': '250 mg' is not of type number"),
        (CLEAN.replace("250", "inf"), "'inf' is not of type number"),
        (
            SEMICOLONS.replace("1.500,5", "1.500").replace("9000", "9"),
            "row 2, column 'dose': '1.500' can be read in two",
        ),
        (CLEAN.replace("2020-01-16", "02/03/2020"), "row 2, column 'seen_on'.*format ="),
        (CLEAN.replace("dose", "dosage"), "lacks the schema's column 'dose'"),
        (CLEAN.replace("disease", "disease,Dose"), "more than one column named 'dose'"),
        (CLEAN.partition("\n")[2], "header = false"),
        (CLEAN.replace("1500.5", "1500,5"), "row 2 has 6 cells where 5 are expected"),
        (CLEAN.replace("b,,", '"b,,'), "row 3 has a quote that is not closed"),
        (CLEAN + "Total,10750.5,,,3\n", "row 6 looks like a total"),
        (CLEAN + "e,1\n", "row 6 has 2 cells"),
        (CLEAN.splitlines()[0], "a header but no rows"),
        ("", "has no rows"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read as a table"):
        read(tmp_path, CLEAN, name)


def test_a_format_settles_dates(tmp_path):
    schema = SCHEMA.replace("max = 2020-01-21", 'max = 2020-01-21\nformat = "%y%d%m"')
    assert_close(read(tmp_path, CLEAN.replace("2020-01-16", "201601"), schema=schema).inputs, torch.tensor(INPUTS))


def column_of(folder, cells, column, beside="1", separator="\t"):
    (folder / "t.csv").write_text(
        "".join(f"{a}{separator}{b}\n" for a, b in [("a", "b"), *((c, beside) for c in cells)])
    )
    schema = Schema.model_validate({"columns": {"a": column, "b": {"type": "number", "min": 0, "max": 9}}})
    return read_rows(folder / "t.csv", schema).values["a"].tolist()


@pytest.mark.parametrize("spelling", [{}, {"format": "%d/%m/%y"}])
def test_the_bounds_decide_the_century_of_a_two_digit_year(tmp_path, spelling):
    born = {"type": "datetime", "min": "1935-01-01", "max": "2006-01-01"} | spelling
    full = ["1940-03-25", "1975-02-01", "2000-02-29", "2005-12-31", "2007-01-13"]
    short = ["25/03/40", "01/02/75", "29/02/00", "31/12/05", "13/01/07"]

    assert column_of(tmp_path, short, born) == column_of(tmp_path, full, born)
    with pytest.raises(InputError, match="row 5, column 'a': '31/12/05' fits the column's bounds in two centuries"):
        column_of(tmp_path, short, born | {"min": "1901-01-01"})


def test_points_that_group_thousands_are_not_taken_for_decimals_between_tabs(tmp_path):
    cells, bounds = ["45.221", "850", "7.000", "1.250"], {"min": 0, "max": 90_000}

    assert column_of(tmp_path, cells, bounds | {"type": "integer"}) == [45_221, 850, 7000, 1250]
    assert column_of(tmp_path, cells, bounds | {"type": "number"}) == [45.221, 850, 7, 1.25]
    with pytest.raises(InputError, match="can be read in two ways"):
        column_of(tmp_path, cells, bounds | {"type": "number"}, beside="1,5")


def test_one_row_cannot_turn_the_others_decimals_into_thousands(tmp_path):
    column = {"type": "number", "min": 0, "max": 2000}

    assert column_of(tmp_path, ["1.037"] * 10, column) == [1.037] * 10
    with pytest.raises(InputError, match="can be read in two ways"):
        column_of(tmp_path, ["1.037"] * 10 + ["2,500"], column)


def test_codes_that_are_equal_as_numbers_stay_apart_if_they_are_listed_apart(tmp_path):
    column = {"type": "category", "values": ["250.1", "250.10", "3", "V45.81"]}

    assert column_of(tmp_path, ["250.10", "250.1", "3.0", "v45.81"], column) == [1, 0, 2, 3]


def test_a_repeated_id_is_refused_under_dp_unless_the_job_accepts_it(tmp_path):
    twice = CLEAN + "A,1,NA,,0\n"
    assert len(read(tmp_path, twice)) == len(read(tmp_path, twice, privacy=PRIVATE | {"unit": "row"})) == 5
    with pytest.raises(InputError, match=r'row 6: the id in column .patient.*privacy.unit = "row"'):
        read(tmp_path, twice, privacy=PRIVATE)


def test_a_draft_schema_is_refused_under_dp(tmp_path):
    with pytest.raises(InputError, match="remove the line `reviewed = false`"):
        table_job(tmp_path, "reviewed = false\n" + SCHEMA, privacy=PRIVATE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max = 2000\n", "", "columns.dose: a column of type number needs max"),
        ("max = 2000", "max = -1", "columns.dose: min should be below max"),
        ("max = 2000", "maximum = 2000", "columns.dose.maximum is not a known key"),
        ("min = 2020-01-01", "min = 3", "columns.seen_on: min and max should be dates"),
        ("yes = [1, 2]", "yes = [0.0]", "columns.disease: 0.0 stands for two categories"),
        ("no = [0]", "no = 0", "columns.disease.values: should be a list"),
        ('"id"', '"prose"', "columns.patient.type should be 'number'"),
        ("columns.disease", "columns.illness", "data.label 'disease' is not among"),
    ],
)
def test_schema_errors_name_the_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        table_job(tmp_path, SCHEMA.replace(old, new))


def test_the_copy_that_a_run_keeps_is_the_same_job(tmp_path):
    job = table_job(tmp_path)
    (tmp_path / "kept").mkdir()
    for name, content in job.files().items():
        (tmp_path / "kept" / name).write_text(content, "utf-8")
    kept = Job.load(tmp_path / "kept" / "job.toml")

    assert (kept.settings, kept.schema.terms()) == (job.settings, job.schema.terms())


def test_what_tabir_wrote_as_text_reads_back(tmp_path):
    (tmp_path / "out.csv").write_bytes(csv_bytes([["=kind", "n"], ["=a", "-1"], ["@b", "2"]]))
    columns = {"=kind": {"type": "category", "values": ["=a", "@b"]}, "n": {"type": "integer", "min": -5, "max": 5}}
    values = read_rows(tmp_path / "out.csv", Schema.model_validate({"columns": columns})).values

    assert (tmp_path / "out.csv").read_text().split() == ["'=kind,n", "'=a,-1", "'@b,2"]
    assert {name: column.tolist() for name, column in values.items()} == {"=kind": [0, 1], "n": [-1, 2]}


def test_the_last_moment_of_the_calendar_is_spelt():
    column = Column(type="datetime", min="2000-01-01", max="9999-12-31T23:59:59")

    assert column.spell(column.bounds[1]) == "9999-12-31"
