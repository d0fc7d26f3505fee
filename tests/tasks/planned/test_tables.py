import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import tabir as api
from support.commands import tabir
from support.federation import Federation
from support.patients import started, visits, write
from tabir_client.statement import statement
from tabir_core.data.records import Subset
from tabir_core.job.job import Job

LEFT = {"type": "number", "min": -3.0, "max": 3.0}


def predictions(study, job, *options, new=None):
    result = tabir("simulate", job, "--data", study.data, "--out", study.run, *options)
    assert result.status == 0, result.err
    new = study.patients(20_000, seed=1) if new is None else new
    new.to_csv(study.test, index=False)
    result = tabir("predict", study.run, study.test, "--out", study.folder / "out.csv")
    assert result.status == 0, result.err
    return new, pd.read_csv(study.folder / "out.csv")


def calibration_slope(truth, chances):
    return LogisticRegression(C=1e6).fit(logit(chances.clip(1e-9, 1 - 1e-9)).to_numpy()[:, None], truth).coef_[0, 0]


def test_it_comes_near_the_true_risk_and_the_report_names_what_matters(study):
    new, found = predictions(study, study.write("ill", rows=20_000, data={"holdout": 0.1}))
    truth, effects = new.ill == "yes", json.loads((study.run / "effects.json").read_text())

    # No additive model reaches this, since it lacks the product of `left` and `right`.
    assert roc_auc_score(truth, found.probability_yes) > roc_auc_score(truth, new.score) - 0.025
    assert 0.8 < calibration_slope(truth, found.probability_yes) < 1.25
    assert set(effects["pairs"][0]["columns"]) == {"left", "right"}
    assert {column["name"] for column in effects["columns"][:3]} == {"age", "income", "ward"}
    ward = {
        own["value"]: own["effect"][0] for own in next(c for c in effects["columns"] if c["name"] == "ward")["effects"]
    }
    assert ward["b"] - ward["a"] == pytest.approx(1.5, abs=0.45)
    page = (study.run / "report.html").read_text()
    assert all(text in page for text in ("What the model has learnt", "Log loss", "largest class", "fitting the model"))
    assert "<c>" not in page and (study.run / "sites/site-2/effects.json").exists()


def test_no_effect_is_reported_for_gaps_and_categories_that_no_row_has(study):
    wards = {"type": "category", "values": ["a", "b", "<c>", *(f"closed {number}" for number in range(300))]}
    job = study.write("ill", columns={"ward": wards} | dict.fromkeys(["left", "right"], LEFT))
    assert tabir("simulate", job, "--data", study.data, "--out", study.run).status == 0
    columns = json.loads((study.run / "effects.json").read_text())["columns"]
    named = [point["value"] for column in columns for point in column["effects"] if point["at"] is None]

    # Noise passes the threshold once in a while, but not for several of the 303 that have no rows.
    assert {"a", "b", "<c>"} <= set(named) and len(named) <= 5


def test_a_rare_class_is_ranked_and_predicted_at_its_rate(study):
    new, found = predictions(study, study.write("rare", rows=20_000, privacy={"mode": "shared"}))
    truth = new.rare == "yes"

    assert truth.mean() < 0.04 and (found.rare == "yes").any()
    assert roc_auc_score(truth, found.probability_yes) > roc_auc_score(truth, new.score) - 0.07
    assert found.probability_yes.mean() == pytest.approx(truth.mean(), rel=0.35)


def test_several_classes_get_a_log_loss_near_the_true_chances(study):
    new, found = predictions(study, study.write("grade", rows=20_000))
    codes, chances = (
        new.grade.map({"low": 0, "middle": 1, "high": 2}),
        np.exp(new.score.to_numpy()[:, None] * [-1, 0, 1]),
    )
    ours = found[["probability_low", "probability_middle", "probability_high"]].to_numpy()

    assert (
        log_loss(codes, ours / ours.sum(1, keepdims=True))
        < log_loss(codes, chances / chances.sum(1, keepdims=True)) + 0.06
    )


@pytest.mark.parametrize(("mode", "short_by"), [("local", 0.08), ("off", 0.03)])
def test_a_number_is_learnt_in_its_own_units_within_bounds_that_are_far_too_wide(study, mode, short_by):
    new, found = predictions(study, study.write("cost", rows=20_000, privacy={"mode": mode}))

    assert r2_score(new.cost, found.cost) > r2_score(new.cost, 5000 + 300 * new.score) - short_by


def test_a_label_that_is_mostly_zero_is_predicted_at_its_mean(study):
    table, rng = study.patients(32_000), np.random.default_rng(1)
    chance = expit(1.5 * (table.ward == "b") + (table.age - 54) / 15 - 3)
    table["cost"] = (rng.lognormal(5, 0.6, len(table)) * (rng.random(len(table)) < chance)).round(2)
    new, found = predictions(study, study.write("cost", table=table[:12_000]), new=table[12_000:])
    best = r2_score(new.cost, chance[12_000:] * np.exp(5 + 0.6**2 / 2))

    assert r2_score(new.cost, found.cost) > best / 2
    assert found.cost.mean() == pytest.approx(new.cost.mean(), rel=0.35)


def test_thousands_of_categories_are_kept_as_codes_and_learnt(study):
    rng = np.random.default_rng(0)
    risks, codes = rng.normal(0, 2, 3000), rng.zipf(1.2, 40_000) % 3000
    table = pd.DataFrame({"code": codes, "ill": np.where(rng.logistic(size=len(codes)) < risks[codes], "yes", "no")})
    columns = {"code": {"type": "category", "values": list(range(3000))}}
    job = study.write("ill", columns=columns, table=table[:30_000], privacy={"mode": "off"})
    new, found = predictions(study, job, new=table[30_000:])
    is_seldom = new.code.map(table.code[:30_000].value_counts()).fillna(0).between(3, 6).to_numpy()

    assert roc_auc_score(new.ill[is_seldom] == "yes", found.probability_yes[is_seldom]) > 0.7


def test_init_writes_a_whole_job_that_checks_runs_over_grpc_and_is_audited(tmp_path):
    files = [write(tmp_path / f"{at}.csv", visits(rows, seed=at)) for at, rows in enumerate([2400, 300, 600])]
    job = started(tmp_path / "study", files[0])
    checked = tabir("check", job, "--data", files[0])
    run = tabir(
        "simulate", job, "--data", files[0], "--test", files[1], "--transport", "grpc", "--out", tmp_path / "run"
    )

    assert "[model]" not in job.read_text() and "[training]" not in job.read_text()
    assert all(text in checked.out for text in ("fitting the model", "times the noise", '"shared" would divide'))
    assert run.status == 0, run.err
    metrics = json.loads((tmp_path / "run/summary.json").read_text())["metrics"]
    assert metrics["auc"] > 0.9 and metrics["accuracy"] > metrics["majority_share"] + 0.2
    for audit in (
        ["model-inversion", "--truth", files[0], "--column", "ward"],
        ["membership", "--members", files[0], "--non-members", files[1], "--population", files[2], "--shadows", 4],
    ):
        result = tabir("audit", audit[0], tmp_path / "run", *audit[1:], "--out", tmp_path / audit[0])
        assert result.status == 0, result.err


def test_a_run_that_restarts_after_every_round_gives_the_same_model(study):
    job, records = study.load("ill", rows=3000, privacy={"mode": "off"})
    parts = [Subset(records, own) for own in torch.arange(3000).chunk(3)]
    whole, broken = (Federation(job, parts, study.folder / name) for name in ("whole", "broken"))
    whole.run()
    while not broken.coordinator.ending():
        with pytest.raises(ZeroDivisionError):
            broken.run(lambda record: 1 / 0)
        broken.restart_coordinator()
    broken.run()

    torch.testing.assert_close(broken.model(), whole.model())


def test_a_job_that_can_only_give_noise_is_refused_for_nothing_unless_the_user_insists(study):
    job = study.write("ill", rows=20)
    command = ["simulate", job, "--data", study.data, "--out", study.run]
    checked, refused = tabir("check", job, "--data", study.data), tabir(*command)

    assert checked.status == refused.status == 2 and "privacy.accept_noise" in checked.err + refused.err
    assert not statement(study.run / "sites/site-0").events
    assert tabir(*command, "--set", "privacy.accept_noise=true").status == 0
    assert "mostly noise" in (study.run / "report.html").read_text()


def test_any_other_job_that_gives_mostly_noise_says_so_before_it_spends(study):
    study.write("ill", rows=60)
    content = 'task = "synthesize"\n[data]\nschema = "schema.toml"\n[federation]\nsites = 3\n[synthesis]\nrounds = 2\n'
    (job := study.folder / "job.toml").write_text(content)
    result = tabir("simulate", job, "--data", study.data, "--out", study.run)

    assert result.status == 0 and "mostly noise" in result.err
    assert "mostly noise" in (study.run / "report.html").read_text()


@pytest.mark.parametrize(
    "table", [{"training": {"learning_rate": 0.1}}, {"strategy": {"name": "median"}}, {"privacy": {"clip": 2.0}}]
)
def test_a_key_that_a_planned_model_lacks_is_never_ignored(study, table):
    settings = Job.load(study.write("ill", rows=20, **table)).settings
    ((name, given),) = table.items()

    assert settings.model.factory == "linear" and getattr(settings, name).model_dump(include=set(given)) == given
    with pytest.raises(api.InputError, match=rf"{name}\.\w+ has no meaning for the planned model"):
        Job.load(study.write("ill", rows=20, model={"features": "scattering"}, **table))


def test_flat_arrays_with_several_outputs_are_learnt_as_a_table():
    x = np.random.default_rng(0).normal(size=(9000, 4)).astype("f4")
    y = np.stack([100 + 20 * x[:, 0], x[:, 1] ** 2], 1)
    model = api.simulate({"federation": {"sites": 3}}, (x[:8000], y[:8000])).model

    assert r2_score(y[8000:], model(torch.from_numpy(x[8000:])).detach()) > 0.75
