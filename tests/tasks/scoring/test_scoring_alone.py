"""Under DP, no held-out record changes how another is scored, and noise is never taken for a score."""

import pytest
import torch

import tabir
from support.jobs import PRIVATE, make_job
from tabir_core.data.facts import Facts
from tabir_core.data.records import TensorRecords
from tabir_core.models.meaning import UNKNOWN, Kind, Meaning
from tabir_core.tensors import pack
from tabir_tasks.scoring.predictions import Evaluation
from tabir_tasks.scoring.scorecard import Scorecard
from tabir_tasks.training.builder import Training

TAGGER = """
class Tagger(nn.Linear):
    def forward(self, x): return super().forward(x[:, : int(x.any(2).sum(1).max())]).mT
def build(): return Tagger(2, 3)
def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets[:, : outputs.shape[2]], reduction="none").sum(1)
"""


def sequences(lengths):
    x = torch.randn(len(lengths), 6, 2)
    is_padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    return TensorRecords(x.masked_fill(is_padding[..., None], 0), (x[..., 0] > 0).long().masked_fill(is_padding, -100))


@pytest.fixture
def tagging(tmp_path):
    model = {"factory": "own.py:build", "loss": "own.py:loss"}
    return Training(make_job(tmp_path, TAGGER, model=model, data={"shape": [6, 2]}, privacy=PRIVATE))


def norm(sums):
    return float(torch.cat([tensor.flatten() for tensor in sums.values()]).norm())


@pytest.mark.parametrize("position", [0, 10])
def test_a_record_with_outputs_of_another_shape_moves_the_sums_by_no_more_than_any_other(tagging, position):
    records = sequences([4 if at == position else 6 for at in range(64)])
    others = records.take(torch.tensor([at for at in range(64) if at != position]))
    with_it, without = (
        tagging.scoring_task(own).sums(pack(tagging.learner.read()))
        for own in (records, TensorRecords(others.inputs, others.targets))
    )

    assert 0 < norm(with_it - without) <= tagging._scorecard.sensitivity


def test_outputs_whose_shape_varies_are_refused_before_the_run(tagging):
    with pytest.raises(tabir.InputError, match="total_length"):
        tagging.try_held_out([sequences([6, 4] * 10)], [])


def scorecard():
    return Scorecard(Facts(None, 3, ["a", "b", "c"]), private=True, bound=4.0)


def test_a_label_that_the_model_has_no_score_for_stays_within_the_sensitivity():
    label = torch.tensor([[2]])
    evaluation = Evaluation(Meaning(Kind.CLASS_SCORES), torch.zeros(1, 1, 2), label, label > 0, torch.ones(1))

    assert scorecard().sums(evaluation, torch.ones(1).double())["scores"].norm() <= 2**0.5


def test_noise_in_the_scores_of_unreadable_outputs_is_not_taken_for_an_accuracy():
    labels = torch.ones(500, 1).long()
    sums = scorecard().sums(Evaluation(UNKNOWN, None, labels, labels > 0, torch.ones(500)), torch.ones(500).double())

    assert {name for _ in range(20) for name in scorecard().metrics(sums + sums.map(torch.randn_like) * 4)} == {"loss"}


def test_an_accuracy_on_few_records_keeps_its_interval():
    labels, card = torch.arange(120)[:, None] % 3, scorecard()
    evaluation = Evaluation(Meaning(Kind.CLASS_SCORES), torch.randn(120, 1, 3), labels, labels >= 0, torch.ones(120))
    sums = card.sums(evaluation, torch.ones(120).double())

    assert all("accuracy" in card.intervals(sums + sums.map(torch.randn_like) * 7, 7) for _ in range(20))
