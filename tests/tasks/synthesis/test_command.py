"""`tabir synthesize` on bad input and odd tables, and the same task across sites."""

import json

import numpy as np
import pandas as pd
import pytest
import tomli_w

from support.commands import repeated, tabir
from tabir.commands.synthesize import job_for
from tabir_core.aggregation.codec import Total
from tabir_core.tensor_files import load_tensors
from tabir_ingest.loading import load_records
from tabir_tasks.synthesis.marginals.task import Synthesis


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--method", "ctgan"], "--no-privacy"),
        (["--no-privacy", "--epsilon", 1], "either"),
        (["--epsilon", 0], "epsilon"),
        (["--delta", 0.1], "too large"),
        (["--steps", 5], "--steps is for"),
        (["--label", "height"], "not among the schema's columns"),
        (["--out", "made.json"], ".parquet"),
        (["--out", "clinic.csv"], "replace the records"),
        (["--out", "clinic.csv/made.csv"], "not a folder"),
        (["--out", "made.xlsx", "--rows", 2_000_000], "worksheet"),
        (["--save", "clinic.csv"], "Cannot write"),
    ],
)
def test_bad_options_cost_nothing(clinic, monkeypatch, options, said):
    monkeypatch.chdir(clinic.folder)
    before = clinic.data.read_bytes()
    result = clinic.synthesize("--state", "state", *options)
    assert result.status == 2 and said in result.err
    assert clinic.data.read_bytes() == before and not clinic.out.exists()
    assert "Total" not in tabir("budget", "state").out


def test_a_finished_generator_is_neither_replaced_nor_passed_off_as_new(each):
    before = (each.run / "generator.safetensors").read_bytes()
    for options in (["--epsilon", 3], ["--method", "ctgan", "--no-privacy"]):
        result = each.synthesize("--save", each.run, *options)
        assert result.status == 2 and "tabir sample" in result.err
    assert (each.run / "generator.safetensors").read_bytes() == before


def write(clinic, columns, rows):
    clinic.schema.write_text(tomli_w.dumps({"columns": columns}))
    pd.DataFrame(rows, columns=list(columns)).to_csv(clinic.data, index=False)


def test_a_column_without_bounds_is_named_and_a_short_wide_table_stays_within_them(clinic, monkeypatch):
    monkeypatch.setattr("tabir_tasks.synthesis.marginals.chain.ITERATIONS", 3)
    columns = {f"x{at}": {"type": "number", "min": -5, "max": 5} for at in range(30)}
    rows = np.random.default_rng(0).normal(size=(200, 30))
    write(clinic, columns | {"x17": {"type": "number"}}, rows)
    result = clinic.synthesize("--epsilon", 1)
    assert result.status == 2 and "x17" in result.err and "min and max" in result.err
    write(clinic, columns, rows)
    assert clinic.synthesize("--epsilon", 1).status == 0
    made = pd.read_csv(clinic.out)
    assert made.shape == (200, 30) and made.abs().max().max() <= 5 and made.isna().mean().mean() < 0.1


@pytest.mark.parametrize("options", [[], ["--method", "ctgan", "--no-privacy", "--steps", 2]])
def test_a_code_with_20000_values_is_flagged_and_as_an_id_is_made_afresh(clinic, options):
    codes, age = [f"C{code}" for code in range(20_000)], {"type": "integer", "min": 0, "max": 99}
    rows = [(f"uuid-{row}", codes[row], row % 100) for row in range(300)]
    write(clinic, {"uuid": {"type": "id"}, "code": {"type": "category", "values": codes}, "age": age}, rows)
    result = clinic.synthesize(*options)
    assert result.status == 2 and "'code' has 20,000 categories" in result.err and 'type = "id"' in result.err
    write(clinic, {"uuid": {"type": "id"}, "code": {"type": "id"}, "age": age}, rows)
    assert clinic.synthesize("--rows", 70, *options).status == 0
    made = clinic.made()
    assert made.code.nunique() == 70 and not set(made.code) & set(codes)


def test_more_categories_than_bins_keep_their_frequencies(clinic):
    rng, codes = np.random.default_rng(0), list(range(300))
    real = np.minimum(rng.geometric(0.02, 20_000), 299)
    columns = {"code": {"type": "category", "values": codes}, "common": {"type": "category", "values": [False, True]}}
    write(clinic, columns, {"code": real, "common": real < 20})
    assert clinic.synthesize("--no-privacy").status == 0
    made = pd.read_csv(clinic.out)
    assert np.abs(np.bincount(made.code, minlength=300) - np.bincount(real, minlength=300)).sum() / 40_000 < 0.06
    assert (made.common == (made.code < 20)).mean() > 0.98


def test_an_interrupted_run_resumes_and_pays_once(clinic, monkeypatch):
    step, options = Synthesis.step, ["--state", clinic.folder / "state"]

    def interrupted(task, state, total, number, weight):
        if number == 11:
            raise KeyboardInterrupt
        return step(task, state, total, number, weight)

    with monkeypatch.context() as patch:
        patch.setattr(Synthesis, "step", interrupted)
        assert clinic.synthesize(*options).status == 130
    assert clinic.synthesize(*options).status == 0
    (event,) = json.loads(tabir("budget", clinic.folder / "state", "--json").out)["events"]
    assert event["steps"] == 20 and len(clinic.made()) == 600


def test_budget_goes_to_the_pair_that_the_model_gets_wrong(clinic):
    rows = np.random.default_rng(0).integers(4, size=(5000, 6))
    rows[:, 4] = rows[:, 1]
    write(clinic, {name: {"type": "category", "values": [0, 1, 2, 3]} for name in "abcdef"}, rows)
    job = job_for(clinic.schema, {"mode": "off"}).changed(synthesis={"rounds": 3})
    task = Synthesis(job)
    site, state = task.site_task("one", load_records(job, clinic.data)), task.initial_state()
    for number in (1, 2):
        counts, _ = site.contribute(task.broadcast(state, 1, 5000), None, number, None)
        state = task.step(state, Total(counts, 5000, ("one",)), number, 5000)
    plan = task.broadcast(state, 1, 5000)
    assert plan["queries"][plan["shares"].argmax(), 1:].tolist() == [1, 4] and plan["shares"].max() > 0.4


@pytest.mark.parametrize("mode", ["shared", "local"])
def test_sites_that_each_see_one_side_publish_the_whole(clinic, mode):
    """No site has both young and old patients, so only the sum shows that illness follows age."""
    rows, files = clinic.patients(6000), [clinic.folder / f"{at}.csv" for at in range(3)]
    for at, file in enumerate(files):
        rows[rows.age // 20 == at + 1].to_csv(file, index=False)
    job = {"task": "synthesize", "data": {"schema": "schema.toml"}, "federation": {"sites": 3}}
    job |= {"synthesis": {"rounds": 6, "rows": 4000}, "privacy": {"mode": mode, "epsilon": 6.0}}
    (path := clinic.folder / "job.toml").write_text(tomli_w.dumps(job))
    result = tabir("simulate", path, *repeated("--data", files), "--workers", 1, "--out", clinic.run)
    assert result.status == 0, result.err
    made = pd.read_csv(clinic.run / "synthetic.csv")
    assert len(made) == 4000 and (made.age >= 50).mean() == pytest.approx(0.5, abs=0.05)
    assert (made.ill[made.age >= 55] == "yes").mean() > 0.65 > 0.25 > (made.ill[made.age < 45] == "yes").mean()
    assert 5 < json.loads((clinic.run / "summary.json").read_text())["privacy"]["epsilon"] <= 6
    settings = job_for(clinic.schema, {}).changed(synthesis={"rows": 4000})
    site = Synthesis(settings).site_task("one", load_records(settings, files[0]))
    site.save(load_tensors(clinic.run / "generator.safetensors")[0], clinic.folder / "site")
    assert (clinic.folder / "site/synthetic.csv").read_bytes() == (clinic.run / "synthetic.csv").read_bytes()


def test_zero_and_the_bounds_are_kept_exactly_and_a_single_column_is_enough(clinic):
    rng = np.random.default_rng(0)
    real = np.where(rng.random(3000) < 0.3, 0, rng.normal(0.4, 0.4, 3000).clip(-0.1, 0.9).round(3))
    write(clinic, {"x": {"type": "number", "min": -0.1, "max": 0.9}}, {"x": real})
    job = job_for(clinic.schema, {"mode": "off"})
    task, site = Synthesis(job), Synthesis(job).site_task("one", load_records(job, clinic.data))
    counts, _ = site.contribute(task.broadcast(state := task.initial_state(), 1, 3000), None, 1, None)
    task.save(task.result(task.step(state, Total(counts, 3000, ("one",)), 1, 3000)), clinic.run)
    made = clinic.made(clinic.run / "synthetic.csv").x
    for value in ("-0.100", "0.000", "0.900"):
        assert (made == value).mean() == pytest.approx((real == float(value)).mean(), abs=0.03)
