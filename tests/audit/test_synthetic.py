"""The command, on files."""

import json

import numpy as np
import pandas as pd
import pytest

from support.commands import tabir

SCHEMA = """
[columns]
id = { type = "id" }
age = { type = "integer", min = 18, max = 60 }
pay = { type = "number", min = 0, max = 10 }
seen = { type = "datetime", min = 2020-01-01, max = 2024-01-01 }
town = { type = "category", values = ["Aceh", "Bali", "=Java"] }
wards = { type = "integer", min = 0, max = 9 }
ill = { type = "category", values = { no = [0], yes = [1] } }
"""


def people(seed, count=200):
    """With gaps, a constant column and values beyond the schema's bounds."""
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 90, count)
    return pd.DataFrame(
        {
            "id": np.arange(count) + 1000 * seed,
            "age": age,
            "pay": np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(1, 0.5, count).round(3)),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1400, count), "D"),
            "town": rng.choice(["Aceh", "Bali", "=Java", ""], count),
            "wards": 3,
            "ill": np.where(age + rng.normal(0, 10, count) > 55, "yes", "no"),
        }
    )


TRAIN, HOLDOUT, FRESH = people(1), people(2), people(3)


@pytest.fixture
def audit(tmp_path):
    def run(synthetic, *options, train=TRAIN, holdout=HOLDOUT, schema=SCHEMA, **more):
        for name, table in ({"synthetic": synthetic, "train": train, "holdout": holdout} | more).items():
            table.to_csv(tmp_path / f"{name}.csv", index=False)
            options += (f"--{name}", tmp_path / f"{name}.csv")
        if schema:
            (tmp_path / "schema.toml").write_text(schema)
            options += ("--schema", tmp_path / "schema.toml")
        result = tabir("audit", "synthetic", *options, "--out", tmp_path / "out")
        result.err = " ".join(result.err.split())
        if result.status != 2:
            result.found = json.loads((tmp_path / "out/audit.json").read_text())
            result.details, result.page = result.found["details"], (tmp_path / "out/report.html").read_text()
        return result

    return run


def test_fresh_rows_are_useful_and_leak_nothing(audit):
    result = audit(FRESH.assign(id=TRAIN.id), "--label", "ILL", "--fail-on-leak")
    attacks, utility = result.found["attacks"], result.details["utility"]

    assert (result.status, result.found["verdict"]) == (0, "no leak found")
    assert list(attacks) == ["gen_lra", "domias", "dcr", "dcr_difference", "dpi", "classifier"]
    assert [rate for rate, share in attacks["dcr"]["tpr_at_fpr"].items() if share is not None] == ["0", "0.1"]
    assert result.details["echoes"]["id"]["train_rows"] == 200
    assert (result.details["non_members"], result.details["reference"]) == (100, 100)
    assert min(utility["synthetic"]["auc"], utility["real"]["auc"]) > 0.85
    assert result.details["epsilon_lower_bound"] == result.details["copies"]["train_rows"] == 0


def test_near_copies_leak_and_are_pointed_out(audit):
    blurred = TRAIN[:100].assign(pay=TRAIN.pay + 0.01, seen=TRAIN.seen + pd.Timedelta(days=2))
    result = audit(pd.concat([blurred, FRESH[:100]]).drop(columns="id"), "--fail-on-leak", reference=people(4))

    assert (result.status, result.found["verdict"]) == (1, "leaks")
    assert result.details["copies"]["train_rows"] == 0
    assert result.details["non_members"] == 200
    assert result.details["epsilon_lower_bound"] > 1
    assert all(each["row"] == each["closest_synthetic_row"] <= 101 for each in result.details["most_exposed"])


def test_copies_count_however_they_are_spelt_and_whichever_rows_are_attacked(audit):
    copies = TRAIN[:25].assign(id=0, age=1.0 * TRAIN.age, ill=1 * (TRAIN.ill == "yes"))
    copies["town"] = copies.town.str.upper().str.replace("=", "'=")
    result = audit(pd.concat([FRESH, copies, copies]), "--targets", 10, holdout=people(2, 600))

    assert result.found["verdict"] == "leaks"
    assert result.details["copies"] == {
        "synthetic_rows": 50,
        "train_rows": 25,
        "holdout_rows": 0,
        "beyond_chance": True,
        "first_train_rows": list(range(2, 27)),
    }


def test_rows_that_repeat_in_the_training_file_do_not_hide_a_leak(audit):
    assert audit(TRAIN, train=pd.concat([TRAIN, TRAIN])).found["verdict"] == "leaks"


def with_emails(table):
    return table.assign(email=[f"siti{number}@example.org" for number in table.id])


@pytest.mark.parametrize(
    "schema", [SCHEMA, SCHEMA + 'email = { type = "id" }', None], ids=["left out", "an id", "no schema"]
)
def test_copied_emails_are_a_leak_in_any_letter_case_whatever_other_ids_are_absent(audit, schema):
    synthetic = FRESH.drop(columns="id").assign(email=with_emails(TRAIN).email.str.upper())
    result = audit(synthetic, train=with_emails(TRAIN), holdout=with_emails(HOLDOUT).drop(columns="id"), schema=schema)

    assert (result.found["verdict"], result.details["echoes"]["email"]["train_rows"]) == ("leaks", 200)


def test_copied_values_that_the_holdout_cannot_judge_are_refused(audit):
    result = audit(FRESH.assign(email=with_emails(TRAIN).email), train=with_emails(TRAIN))

    assert (result.status, "repeats the 'email' of 200 training rows" in result.err) == (2, True)


def test_without_a_schema_copied_names_are_a_leak_and_no_column_is_dropped_in_silence(audit):
    def named(table):
        return table.assign(name=[f"Siti {number} Rahma" for number in table.id], insured=table.id % 2)

    synthetic = named(FRESH).assign(name=named(TRAIN).name, insured=np.linspace(0, 1, 200), extra=1).drop(columns="age")
    result = audit(synthetic, train=named(TRAIN), holdout=named(HOLDOUT), schema=None)
    columns = result.details["fidelity"]["columns"]

    assert result.found["verdict"] == "leaks"
    assert "'name' repeats the values of 200 training rows" in result.found["headline"]
    assert list(columns) == ["pay", "seen", "town", "wards", "ill", "insured"]
    assert columns["insured"]["measure"] == "kolmogorov_smirnov"
    assert "has it: age, extra." in result.page


def test_a_holdout_from_another_population_is_not_taken_for_a_leak(audit):
    result = audit(FRESH, holdout=HOLDOUT.assign(age=HOLDOUT.age + 40))

    assert (result.found["leak_found"], result.found["verdict"]) == (True, "inconclusive")
    assert "Split the real rows at random" in result.page


def test_where_every_row_is_common_matches_are_chance_and_the_audit_cannot_tell(audit):
    schema = '[columns]\nill = { type = "category", values = ["no", "yes"] }'
    result = audit(FRESH, schema=schema)

    assert result.details["copies"]["train_rows"] == 200
    assert (result.found["leak_found"], result.found["verdict"]) == (False, "inconclusive")


def test_too_few_rows_clear_nothing(audit):
    assert audit(TRAIN[:10], train=TRAIN[:20], holdout=HOLDOUT[:20]).found["verdict"] == "inconclusive"


def test_values_that_only_one_file_has_count_and_stay_text(audit):
    town = "<script>$x^</script>"
    result = audit(FRESH.assign(town=town, age=FRESH.age + 1e200, pay=np.nan, ill="no"), "--label", "ill")
    columns = result.details["fidelity"]["columns"]

    assert columns["town"]["synthetic"] == columns["age"]["synthetic"] == pytest.approx(1)
    assert columns["pay"]["synthetic"] == pytest.approx(TRAIN.pay.notna().mean())
    assert result.details["utility"]["synthetic"]["auc"] == 0.5
    assert "&lt;script&gt;$x^" in result.page
    assert "<script>" not in result.page


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ([], {"holdout": TRAIN}, "must be separate parts"),
        ([], {"reference": pd.concat([people(4), HOLDOUT[:50]])}, "50 of the 200 rows"),
        ([], {"holdout": HOLDOUT[:15]}, "has 15 rows, and the audit needs at least 20"),
        ([], {"holdout": HOLDOUT.drop(columns="pay")}, "'pay'"),
        (["--label", "health"], {}, "not among the audited columns (age, pay,"),
        (["--label", "wards"], {}, "fewer than two values"),
        (["--delta", "nan"], {}, "--delta should be"),
    ],
)
def test_bad_input_is_named(audit, options, files, message):
    result = audit(FRESH, *options, **files)

    assert result.status == 2
    assert message in result.err
