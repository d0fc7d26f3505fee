"""One job on one state folder, with the site's files changed in between."""

import sqlite3
from contextlib import closing

import pytest
import torch

from support.accountant import independent_epsilon
from support.federation import identity
from support.jobs import PRIVATE, blobs, make_job
from tabir.deployment.site import SiteOptions, run_site
from tabir.tasks.training import Training
from tabir_client.sides import Sides
from tabir_client.statement import statement
from tabir_core.data.records import DatasetRecords, Subset
from tabir_core.network.message import Message
from tabir_core.tensors import pack
from tabir_protos import federation_pb2 as wire

RECORDS = blobs(120)
A, B, C, AB, AC, BC = (
    Subset(RECORDS, torch.cat([torch.arange(40) + 40 * part for part in parts]))
    for parts in ([0], [1], [2], [0, 1], [0, 2], [1, 2])
)


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """Starts the site as `tabir client` does, and tells whether it answers a request that takes its whole epsilon."""
    job = make_job(tmp_path, privacy=PRIVATE, federation={"sites": 1}, training={"rounds": 1})
    training = Training(job)
    task = training.coordinator_half(None)
    state = task.initial_state()
    tensors = {"train": task.broadcast(state, 100), "score": pack(training.learner.read())}

    def ask(what, records, held_out, max_epsilon=None):
        def work(connection):
            opening = wire.Open(run="a", round=1, cohort=["a"], cohort_weight=100, scoring=what == "score")
            return what and connection._site.answer(Message(wire.Envelope(open=opening), tensors[what]))

        monkeypatch.setattr("tabir_client.connection.Connection.work", work)
        options = SiteOptions(max_epsilon=max_epsilon, held_out=held_out)
        answer = run_site(job, "127.0.0.1:1", identity("a"), records, tmp_path / "state", options)
        return what and {wire.DECLINE_NONE: True, wire.DECLINE_BUDGET: False}[answer.envelope.reply.declined]

    return ask


@pytest.mark.parametrize(("first", "second"), [("train", "score"), ("score", "train")])
@pytest.mark.parametrize(
    ("later", "is_answered"),
    [((A, B), True), ((AC, B), True), ((A, BC), True), ((B, A), False)],
    ids=["the same", "more to train on", "more held out", "swapped"],
)
def test_training_and_scoring_each_have_the_jobs_epsilon_unless_records_may_have_moved(
    answers, first, second, later, is_answered
):
    assert answers(first, A, B)
    assert answers(second, *later) is is_answered


def test_records_that_were_trained_on_can_be_held_out_only_under_a_cap_for_both(answers, tmp_path):
    assert answers("train", AB, None)
    assert not answers("score", A, B)
    assert answers("score", A, B, max_epsilon=5.0)

    total = statement(tmp_path / "state")
    assert 4 < independent_epsilon(map(dict, total.events + total.held_out.events), total.delta) < 5


def test_new_records_can_be_held_out_later_and_a_start_on_the_wrong_files_costs_nothing(answers):
    assert answers("train", A, None)
    answers(None, B, A)
    assert answers("score", A, B)


def test_a_ledger_of_format_2_opens_whole_and_its_job_goes_on(answers, tmp_path):
    assert answers("train", A, B)
    before = statement(tmp_path / "state")
    with closing(sqlite3.connect(tmp_path / "state/ledger.sqlite")) as database:
        database.executescript("DROP TABLE sides; PRAGMA user_version = 2;")

    assert statement(tmp_path / "state") == before
    assert answers("score", A, B)
    assert statement(tmp_path / "state").events == before.events


def test_a_dataset_that_augments_at_random_is_still_told_from_another():
    class Jittered(list):
        def __getitem__(self, position):
            return super().__getitem__(position) + torch.randn(4), 0

    one, other = (DatasetRecords(Jittered(RECORDS.inputs[start : start + 9])) for start in (0, 1))
    assert Sides.of(one, None) == Sides.of(one, None) != Sides.of(other, None)
