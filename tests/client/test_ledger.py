import json
import math
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from torch.testing import assert_close

from support.accountant import independent_epsilon
from support.commands import tabir
from support.federation import Federation, phase_of, train
from support.jobs import MASKED, PRIVATE, blob_sites, blobs, make_job
from tabir_client.holdout import Holdout
from tabir_client.ledger import Ledger
from tabir_client.statement import statement
from tabir_client.updates import LostStateError
from tabir_core.errors import InputError, RunError
from tabir_core.network.message import Message
from tabir_core.tensors import pack
from tabir_protos import federation_pb2 as wire

STEPS = 2


def private_job(folder, rounds=3, sites=1, **tables):
    tables = {"privacy": PRIVATE, "federation": {"sites": sites}} | tables
    return make_job(folder, training={"rounds": rounds, "local_steps": STEPS, "batch_size": 20}, **tables)


def steps_charged(folder):
    return sum(event.steps for event in statement(folder).events)


def another_job(tmp_path, run, privacy, records=None, **options):
    """Run from the same state folder."""
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    federation = Federation(private_job(tmp_path, privacy=privacy), [records or blobs(100)], tmp_path)
    federation.restart_site("site-0", **options)
    federation.restart_coordinator(run)
    return federation.run()


def test_ten_rounds_with_partial_participation_restarts_and_a_retry(tmp_path):
    job = private_job(tmp_path, 10, federation={"sites": 5, "cohort": 4, "quorum": 4}, aggregation=MASKED)
    federation, asked, sabotage = Federation(job, blob_sites(*[100] * 5), tmp_path), set(), [3, 6]

    def link(name, request):
        if phase_of(request) == (federation.round, 0):
            asked.add((name, federation.round))
        if phase_of(request) == (None, 2) and federation.round in sabotage:
            sabotage.remove(federation.round)
            for site in federation.sites:
                federation.restart_site(site)
        return federation.deliver(name, request)

    federation.link = link
    summary = federation.run()

    assert [record["attempts"] for record in federation.rounds()] == [1, 1, 2, 1, 1, 2, 1, 1, 1, 1]
    for name in federation.sites:
        assert steps_charged(tmp_path / name) == STEPS * sum(site == name for site, _ in asked)
        assert summary.privacy.epsilon_by_site[name] == statement(tmp_path / name).epsilon <= 3
    assert summary.privacy.epsilon == max(summary.privacy.epsilon_by_site.values())


class Asker:
    """A coordinator that asks one site whatever it likes."""

    def __init__(self, folder, **tables):
        self.federation = Federation(private_job(folder, **tables), [blobs(100)], folder)
        self.task = self.federation.training.coordinator_task(None)
        self.broadcast = self.task.broadcast(pack(self.federation.committed()), 1, 100)

    def ask(self, scale=1.0, **changes):
        opening = {"run": "r", "round": 1, "attempt": "a", "cohort": ["site-0"], "cohort_weight": 100} | changes
        return self.federation.deliver("site-0", Message(wire.Envelope(open=opening), self.broadcast * scale))


def test_a_retry_on_the_same_broadcast_repeats_the_update_for_nothing(tmp_path):
    asker = Asker(tmp_path)
    first = asker.ask()
    asker.federation.restart_site("site-0")

    assert_close(dict(asker.ask(attempt="b").tensors), dict(first.tensors), atol=0, rtol=0)
    assert steps_charged(tmp_path / "site-0") == STEPS


def test_nothing_that_the_coordinator_says_gets_more_than_the_budget(tmp_path):
    asker = Asker(tmp_path)
    answers = [asker.ask(), asker.ask(scale=1.1), asker.ask(run="other"), asker.ask(run="third"), asker.ask(round=2)]

    assert [answer.envelope.reply.declined for answer in answers] == [0, 0, 0, wire.DECLINE_BUDGET, wire.DECLINE_BUDGET]
    assert steps_charged(tmp_path / "site-0") == 3 * STEPS
    assert not answers[-1].tensors


@pytest.fixture
def stored_but_not_charged(tmp_path, monkeypatch):
    asker = Asker(tmp_path, strategy={"name": "scaffold"})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Ledger, "charge", lambda *_: exit())
        asker.ask()
    asker.federation.restart_site("site-0")
    assert steps_charged(tmp_path / "site-0") == 0
    return asker


def test_an_update_stored_just_before_a_crash_is_charged_once_when_it_is_sent(tmp_path, stored_but_not_charged):
    assert stored_but_not_charged.ask().tensors
    assert steps_charged(tmp_path / "site-0") == STEPS


def test_such_an_update_is_withheld_once_the_budget_has_gone_elsewhere(stored_but_not_charged):
    for run in "xyz":
        stored_but_not_charged.ask(run=run)
    assert stored_but_not_charged.ask().envelope.reply.declined == wire.DECLINE_BUDGET


def test_such_an_update_is_charged_if_the_coordinator_builds_on_its_state(tmp_path, stored_but_not_charged):
    (stored,) = (tmp_path / "site-0").rglob("*.safetensors")
    stored_but_not_charged.ask(round=2, last_counted=stored.stem)
    assert steps_charged(tmp_path / "site-0") == 2 * STEPS


def test_running_the_job_again_does_not_reset_its_budget(tmp_path):
    federation = train(private_job(tmp_path), [blobs(100)], tmp_path)
    federation.restart_site("site-0", max_epsilon=100.0)
    federation.restart_coordinator("second run")
    summary = federation.run()

    assert (summary.stop_reason, summary.rounds_completed, summary.failed) == ("budget", 0, True)
    assert steps_charged(tmp_path / "site-0") == 3 * STEPS


def test_a_site_at_its_cap_withdraws_and_the_others_go_on(tmp_path):
    federation = Federation(private_job(tmp_path, 6, sites=4, aggregation=MASKED), blob_sites(*[100] * 4), tmp_path)
    federation.restart_site("site-2", max_epsilon=2.0)
    summary = federation.run()

    assert summary.stop_reason == "completed"
    assert "site-2" in federation.rounds()[0]["sites"]
    assert "site-2" not in federation.rounds()[-1]["sites"]
    assert 1.5 < statement(tmp_path / "site-2").epsilon <= 2
    assert (tmp_path / "site-2" / "model.safetensors").exists()


def test_all_jobs_share_the_first_ones_cap_until_the_operator_raises_it(tmp_path, caplog):
    assert another_job(tmp_path, "a", PRIVATE).stop_reason == "completed"
    assert another_job(tmp_path, "b", PRIVATE | {"clip": 2.0}).rounds_completed == 0
    assert "site-0 cannot afford all 3 rounds" in caplog.text
    assert another_job(tmp_path, "b", PRIVATE | {"clip": 2.0}, max_epsilon=3.4).rounds_completed == 0
    assert another_job(tmp_path, "c", PRIVATE | {"epsilon": 0.5}).stop_reason == "completed"

    total = statement(tmp_path / "site-0")
    assert (len(total.jobs), total.max_epsilon) == (2, 3.4)
    assert total.epsilon - 0.03 < independent_epsilon(map(dict, total.events), total.delta) <= total.epsilon <= 3.4


def test_a_job_that_released_nothing_sets_no_cap(tmp_path):
    Federation(private_job(tmp_path, privacy=PRIVATE | {"epsilon": 50.0}), [blobs(100)], tmp_path)
    another_job(tmp_path, "a", PRIVATE)
    assert statement(tmp_path / "site-0").max_epsilon == 3


def test_a_job_without_dp_needs_the_operators_word_and_leaves_the_total_unbounded(tmp_path):
    another_job(tmp_path, "a", PRIVATE)
    with pytest.raises(InputError, match="pass --max-epsilon inf"):
        another_job(tmp_path, "b", {"mode": "off"})
    Ledger(tmp_path / "site-0").set_max_epsilon(math.inf)
    assert another_job(tmp_path, "b", {"mode": "off"}).stop_reason == "completed"

    assert json.loads(tabir("budget", tmp_path / "site-0", "--json").out)["epsilon"] is None
    assert "Total: unbounded" in tabir("budget", tmp_path / "site-0").out


def test_the_public_row_count_stays_as_first_given(tmp_path):
    assert another_job(tmp_path, "a", PRIVATE, blobs(104)).sites == {"site-0": 100}
    assert another_job(tmp_path, "b", PRIVATE | {"clip": 2.0}, blobs(106), max_epsilon=9.0).sites == {"site-0": 100}
    with pytest.raises(InputError, match="began with 100 public rows"):
        another_job(tmp_path, "c", PRIVATE, public_rows=120)


def test_delta_must_be_below_one_over_the_rows(tmp_path):
    with pytest.raises(InputError, match=r"privacy.delta = 0.01 is too large for 100 rows"):
        Federation(private_job(tmp_path, privacy=PRIVATE | {"delta": 0.01}), [blobs(100)], tmp_path)


@pytest.mark.parametrize("lost", ["ledger.sqlite", "updates"])
def test_a_site_that_lost_its_state_is_told_so_and_spends_nothing_more(tmp_path, lost):
    federation = Federation(private_job(tmp_path), [blobs(100)], tmp_path)

    def lose(record):
        (tmp_path / "site-0" / lost).rename(tmp_path / "elsewhere")
        federation.restart_site("site-0")

    with pytest.raises(LostStateError, match="Restore that folder"):
        federation.run(lose)


@pytest.mark.parametrize("kept", [0, 100, 5000])
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(tmp_path, kept):
    federation = train(private_job(tmp_path), [blobs(100)], tmp_path)
    path = tmp_path / "site-0" / "ledger.sqlite"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(RunError, match="Restore it"):
        federation.restart_site("site-0")


def test_a_ledger_from_a_newer_release_is_refused(tmp_path):
    Ledger(tmp_path)
    database = sqlite3.connect(tmp_path / "ledger.sqlite")
    database.execute("PRAGMA user_version = 99")
    database.close()
    assert "newer Tabir" in tabir("budget", tmp_path).err


def test_a_ledger_that_another_program_holds_is_not_called_damaged(tmp_path, monkeypatch):
    """Whoever restored an older copy on that advice would lose the charges made since."""
    monkeypatch.setattr("tabir_client.ledger.BUSY_SECONDS", 0.01, raising=False)
    ledger = Ledger(tmp_path / "odd ?#%41 name")
    with closing(sqlite3.connect(tmp_path / "odd ?#%41 name" / "ledger.sqlite")) as browser:
        browser.execute("BEGIN EXCLUSIVE")
        with pytest.raises(RunError, match="Close the other program"):
            ledger.set_max_epsilon(1.0)
    assert ledger.cap([]).epsilon == math.inf


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_ledger_without_the_right_to_write_can_be_read_and_is_not_called_damaged(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.set_max_epsilon(2.0)
    (tmp_path / "ledger.sqlite").chmod(0o400)

    assert statement(tmp_path).max_epsilon == 2
    with pytest.raises(RunError, match="may write"):
        ledger.set_max_epsilon(1.0)


def test_a_coordinator_that_gives_up_on_every_update_gets_only_a_few_computed_for_nothing(tmp_path):
    asker = Asker(tmp_path)
    answers = [asker.ask(run=str(run), timeout=1e-9).envelope.reply.declined for run in range(9)]

    assert answers == [wire.DECLINE_LATE] * 4 + [wire.DECLINE_NONE] * 3 + [wire.DECLINE_BUDGET] * 2


def test_an_unpaid_update_is_made_again_once_the_records_have_changed(tmp_path):
    asker, records = Asker(tmp_path), blobs(100)
    asker.federation.restart_site("site-0", holdout=Holdout(records, training_name="before"))
    assert asker.ask(timeout=1e-9).envelope.reply.declined == wire.DECLINE_LATE
    asker.federation.restart_site("site-0", holdout=Holdout(records, training_name="after"))

    assert asker.ask().tensors
    assert [spending.records for spending in Ledger(tmp_path / "site-0").spending()] == [{"after"}]
