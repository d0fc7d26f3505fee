import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.jobs import PRIVATE, blobs, save, write_job
from tabir_client.site import Site
from tabir_client.statement import statement
from tabir_server import checkpoints
from tabir_server.events import on_each_round
from tabir_simulation.scenario import Scenario
from tabir_simulation.simulation import Simulation


def scenario(folder, sites, **tables):
    job = write_job(folder, federation={"sites": sites, "cohort": 6}, **{"training": {"rounds": 3}} | tables)
    return Scenario(job=job, data=[save(folder / "data.npz", blobs(2 * sites))])


def test_a_hundred_thousand_sites_of_which_only_the_cohorts_are_built_or_stored(tmp_path, monkeypatch):
    built, build = [], Site.__init__
    monkeypatch.setattr(Site, "__init__", lambda *a, **k: built.append(a[3].name) or build(*a, **k))
    summary = Simulation.of(scenario(tmp_path, 100_000), None).run(tmp_path / "run", workers=1)
    rounds = [json.loads(line)["sites"] for line in (tmp_path / "run/rounds.jsonl").read_text().splitlines()]

    assert (len(summary.sites), sorted(built)) == (100_000, sorted(site for cohort in rounds for site in cohort))
    assert [path.name for path in tmp_path.glob("run/sites/*/*")] == ["given.json"]
    assert b"site-77777" not in max(tmp_path.glob("run/checkpoints/round-*")).read_bytes()
    assert "99,800 more sites" in (tmp_path / "run/report.html").read_text()


def test_in_a_large_private_population_those_that_took_part_have_ledgers(tmp_path):
    summary = Simulation.of(scenario(tmp_path, 500, privacy=PRIVATE), None).run(tmp_path / "run", workers=1)

    assert 6 < len(summary.privacy.epsilon_by_site) <= 18
    assert {
        path.parent.name: statement(path.parent).epsilon for path in tmp_path.glob("run/sites/*/ledger.sqlite")
    } == summary.privacy.epsilon_by_site


def test_standings_that_have_left_the_checkpoint_are_resumed_too(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_STANDINGS", 8)
    given = scenario(tmp_path, 20, strategy={"name": "scaffold"}, training={"rounds": 9})
    Simulation.of(given, None).run(tmp_path / "unbroken", workers=1)
    with pytest.raises(ZeroDivisionError):
        Simulation.of(given, None).run(
            tmp_path / "run", workers=1, listener=on_each_round(lambda record: 1 / (record.round - 6))
        )
    assert len(list(tmp_path.glob("run/checkpoints/sites/*"))) > 1
    Simulation.of(given, None).run(tmp_path / "run", workers=1)

    assert_close(*(load_file(tmp_path / out / "model.safetensors") for out in ("run", "unbroken")), atol=0, rtol=0)
