"""Who a job protects is a person's choice, and `check` finds the columns and the ledgers that would spoil a job."""

import tomllib

import numpy as np
import pytest

from support.commands import tabir
from support.patients import started, visits, write

ROWS = np.arange(600)
# Three visits a patient, each with another doctor, in one of four hospitals.
VISITS = visits(600, visits_each=3).assign(visit_id=ROWS * 7, doctor_id=ROWS % 50 + 100)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*options, data="visits.csv"):
    return tabir("check", "job.toml", "--data", data, *options)


def statistics(*options):
    return tabir("statistics", "visits.csv", "--schema", "schema.toml", "--out", "out.json", "--overwrite", *options)


@pytest.mark.parametrize("table", [VISITS, visits(600).assign(hospital_id=ROWS % 40)], ids=["visits", "hospitals"])
def test_init_never_chooses_the_unit_and_the_job_waits_for_a_person_to(tmp_path, table):
    job = started(tmp_path, write(tmp_path / "visits.csv", table))
    refused = check()

    assert "unit" not in tomllib.loads(job.read_text())["privacy"]
    assert (refused.status, 'privacy.unit = "Patient ID" or' in refused.err) == (2, True)
    job.write_text(job.read_text().replace('# unit = "Patient ID"', 'unit = "Patient ID"'))
    assert "for each Patient ID" in check().out
    assert check().status == 0


@pytest.mark.parametrize("unit", ["visit_id", "doctor_id"])
def test_a_unit_that_divides_a_patients_rows_is_refused_until_that_id_is_disowned(tmp_path, unit):
    started(tmp_path, write(tmp_path / "visits.csv", VISITS), "outcome", "--unit", unit)
    refused, schema = check(), tmp_path / "schema.toml"

    assert (refused.status, f"one 'Patient ID' belong to as many as 3 values of '{unit}'" in refused.err) == (2, True)
    schema.write_text(schema.read_text().replace('ID"]\ntype = "id"', 'ID"]\ntype = "id"\nperson = false'))
    assert check().status == 0


def test_a_ledger_keeps_to_the_column_that_it_began_with(tmp_path):
    started(tmp_path, write(tmp_path / "visits.csv", VISITS))
    schema = tmp_path / "schema.toml"
    schema.write_text(schema.read_text().replace('type = "id"', 'type = "id"\nperson = false'))

    assert statistics("--unit", "visit_id").status == 0
    assert "for each visit_id, and this job for each patient_id" in statistics("--unit", "Patient ID").err


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"pressure": ""}, "column 'pressure' has no value in any row"),
        ({"cost": ROWS[:300] / 100}, "all values in column 'cost' are in the lowest 3%"),
        ({"ward": ""}, "column 'ward' has no value in any row"),
        ({"age": ROWS[:300] + 400}, "300 of the 300 values in column 'age' are outside the schema's bounds"),
        ({"age": np.where(ROWS[:300] < 200, 400, 40)}, "200 of the 300 values in column 'age' are outside"),
    ],
)
def test_check_finds_a_column_that_is_blank_or_in_another_unit(tmp_path, change, said):
    started(tmp_path, write(tmp_path / "visits.csv", visits(300)))
    result = check(data=write(tmp_path / "other.csv", visits(300).assign(**change)))

    assert (result.status, said in result.err) == (2, True)


def test_a_column_wholly_in_another_unit_is_never_trained_on(tmp_path):
    started(tmp_path, write(tmp_path / "visits.csv", visits(300)))
    months = write(tmp_path / "months.csv", visits(300).assign(age=ROWS[:300] + 400))

    assert "convert them" in tabir("simulate", "job.toml", "--data", months, "--out", "run").err


def test_check_says_what_a_ledger_has_room_for_and_changes_nothing_in_it(tmp_path):
    started(tmp_path, write(tmp_path / "visits.csv", visits(300)))
    statistics("--state", "state")
    before, refused = (tmp_path / "state/ledger.sqlite").read_bytes(), check("--state", "state")
    needed = refused.err.rpartition("--max-epsilon ")[2].strip(". \n")

    assert (refused.status, "room for 0 of this job's 59 rounds" in refused.err) == (2, True)
    assert check("--state", "state", "--max-epsilon", float(needed) - 0.02).status == 2
    assert check("--state", "state", "--max-epsilon", needed).status == 0
    assert 3.1 < float(needed) < 3.3
    assert (tmp_path / "state/ledger.sqlite").read_bytes() == before


@pytest.mark.parametrize(("rows", "status"), [(400, 0), (900, 2)])
def test_check_says_that_a_site_has_grown_past_its_frozen_count(tmp_path, rows, status):
    started(tmp_path, write(tmp_path / "visits.csv", visits(300)))
    statistics("--state", "state", "--max-epsilon", 9)
    write(tmp_path / "visits.csv", visits(rows))
    result = check("--state", "state")

    assert result.status == status
    assert f"frozen at 300. A new job takes a closer one with --public-rows {rows}" in result.out + result.err
