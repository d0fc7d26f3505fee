import pytest
import torch
from torch.testing import assert_close

from support.federation import Federation, train
from support.jobs import blob_sites, blobs, make_job
from tabir_core.errors import InputError

PARTITIONS = blob_sites(20, 70, 130)


def overfitting(folder, **training):
    """A third of the test labels disagree with the sites', so its loss falls and then rises."""
    test = blobs(300, seed=9)
    test.targets[:100] = (test.targets[:100] + 1) % 3
    return Federation(make_job(folder, training={"rounds": 40} | training), PARTITIONS, folder, test=test)


@pytest.mark.parametrize("every", [1, 2])
def test_the_run_stops_after_so_many_worse_scores_and_keeps_the_best_model(tmp_path, every):
    whole = overfitting(tmp_path / "whole", eval_every=every)
    whole.run()
    losses = {record["round"]: record["metrics"]["loss"] for record in whole.rounds() if record["metrics"]}
    best = min(losses, key=losses.get)
    stopped = overfitting(tmp_path / "stopped", early_stopping=3, eval_every=every)
    summary = stopped.run()

    assert 1 < best < 30
    assert (summary.stop_reason, summary.model_round, summary.rounds_completed) == (
        "early_stopping",
        best,
        best + 3 * every,
    )
    assert summary.metrics["loss"] == losses[best]
    assert_close(stopped.model(), train(make_job(tmp_path, training={"rounds": best}), PARTITIONS, tmp_path).model())
    assert all(site.summary == summary for site in stopped.sites.values())


def test_the_count_and_the_best_model_outlast_restarts(tmp_path):
    expected = overfitting(tmp_path / "a", early_stopping=3).run()

    def interrupt(record):
        raise KeyboardInterrupt

    for _ in range(expected.rounds_completed):
        with pytest.raises(KeyboardInterrupt):
            overfitting(tmp_path / "b", early_stopping=3).run(interrupt)
    resumed = overfitting(tmp_path / "b", early_stopping=3)

    assert resumed.run(interrupt).model_dump(exclude={"run"}) == expected.model_dump(exclude={"run"})
    assert len(list(tmp_path.glob("b/run/checkpoints/*.safetensors"))) == 3


def test_accuracy_is_better_when_higher(tmp_path):
    federation = overfitting(tmp_path, early_stopping=4, early_stopping_metric="Accuracy")
    summary = federation.run()

    assert summary.model_round == 1 + int(
        torch.tensor([r["metrics"]["accuracy"] for r in federation.rounds()]).argmax()
    )


def test_it_needs_a_test_set_that_gives_the_metric(tmp_path):
    with pytest.raises(InputError, match="Give one with --test"):
        Federation(make_job(tmp_path, training={"early_stopping": 2}), PARTITIONS, tmp_path)
    with pytest.raises(InputError, match="is rmse, but this model is scored by accuracy, majority_share, auc, loss"):
        overfitting(tmp_path, early_stopping=2, early_stopping_metric="rmse")


def test_if_it_is_switched_off_afterwards_the_sites_get_the_last_model_too(tmp_path):
    assert overfitting(tmp_path, early_stopping=99).run().model_round < 40
    again = overfitting(tmp_path)

    assert again.run().model_round == again.sites["site-0"].summary.model_round == 40
