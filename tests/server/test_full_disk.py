"""A limit on the size of files stands in for a full disk: both fail a write part of the way through."""

import resource
from contextlib import ExitStack, contextmanager

import pytest
from torch.testing import assert_close

from support.federation import Federation, train
from support.jobs import PRIVATE, blob_sites, make_job
from support.loopback import Loopback
from tabir_client.statement import statement
from tabir_core.errors import RunError

PARTITIONS = blob_sites(20, 70, 130)
WIDE = {"factory": "mlp", "args": {"width": 400}}


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("strategy", "unwritten"), [("fedavgm", r"run/checkpoints/round-0+3"), ("scaffold", r"site-\d/updates/")]
)
def test_the_error_names_the_file_and_the_run_resumes_from_the_last_good_state(tmp_path, strategy, unwritten):
    job = make_job(tmp_path, model=WIDE, training={"rounds": 4}, strategy={"name": strategy})
    with pytest.raises(RunError, match=rf"Cannot write .*{unwritten}.*free some space"), ExitStack() as full:
        Federation(job, PARTITIONS, tmp_path).run(
            lambda r: r.round == 2 and full.enter_context(files_of_at_most(500_000))
        )

    assert not list(tmp_path.rglob(".tabir-partial-*"))
    assert_close(
        train(job, PARTITIONS, tmp_path).model(), train(job, PARTITIONS, tmp_path / "unbroken").model(), atol=0, rtol=0
    )


def test_an_upload_with_no_room_to_wait_ends_the_run_with_a_message(tmp_path):
    with Loopback(make_job(tmp_path, model=WIDE), tmp_path).serving() as loopback:
        sites = loopback.start_all(PARTITIONS, patience=0.5)
        with pytest.raises(RunError, match=r"Cannot write .*run: File too large"), files_of_at_most(500_000):
            loopback.run()
    assert all("No coordinator" in str(site.exception(30)) for site in sites)


def test_a_site_that_cannot_charge_its_ledger_sends_nothing(tmp_path):
    federation, answers = Federation(make_job(tmp_path, privacy=PRIVATE), PARTITIONS, tmp_path), []
    federation.link = lambda name, request: answers.append(federation.deliver(name, request))
    with pytest.raises(RunError, match=r"Cannot use the privacy ledger.*Free some space"), files_of_at_most(4096):
        federation.run()

    assert (answers, statement(tmp_path / "site-0").jobs) == ([], [])
