"""Queries the final model as any of its users could."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tabir_audit.rates import Scores
from tabir_core.data.records import Batch, Records, in_order
from tabir_core.models.learner import Learner
from tabir_core.models.losses import default_loss, per_record

# Losses are held between these, so that their logarithms are finite.
LEAST_LOSS, MOST_LOSS = 1e-15, 500.0
TOP = 3


@dataclass(frozen=True)
class Answers:
    """A model's answers about some records, with one row for each.

    Attributes:
        losses: Each record's loss.
        details: For a classifier, the logarithms of its highest probabilities and the true class. Otherwise no columns.
    """

    losses: Scores
    details: Scores

    @property
    def confidence(self) -> Scores:
        """The logit of exp(-loss), the true label's probability. It is about normal (Carlini et al., 2022)."""
        return -np.log(np.expm1(self.losses))


@torch.no_grad()
def ask(learner: Learner, records: Records) -> Answers:
    """Runs the model on the records, in evaluation mode."""
    learner.module.eval()
    losses, details = [], []
    for batch in map(learner.prepare, in_order(records)):
        outputs, logits = learner.outputs_and_logits(batch.inputs)
        losses.append(record_losses(learner, outputs, batch))
        classifies = isinstance(outputs, Tensor) and outputs.dim() == 2 and not batch.targets.is_floating_point()
        if classifies and batch.targets.dim() == 1:
            top = logits.log_softmax(1).topk(min(TOP, outputs.shape[1])).values
            details.append(torch.cat([top.double(), batch.targets[:, None]], 1))
        else:
            details.append(losses[-1].new_zeros(len(batch), 0))
    clamped = torch.cat(losses).nan_to_num(MOST_LOSS).clamp(LEAST_LOSS, MOST_LOSS)
    return Answers(clamped.cpu().numpy(), torch.cat(details).nan_to_num(0).cpu().numpy())


def record_losses(learner: Learner, outputs: Tensor, batch: Batch) -> Tensor:
    """Returns each record's loss in float64, since a memorised record's loss is below float32's rounding."""
    if learner.loss is default_loss:
        return default_loss(outputs.double(), batch.targets)
    if (losses := learner.loss(outputs, batch.targets)).shape[:1] == (len(batch),):
        return per_record(losses).double()

    def alone(at: int) -> Tensor:
        return learner.loss(tree_map_only(Tensor, lambda t: t[at : at + 1], outputs), batch.targets[at : at + 1]).mean()

    return torch.stack([alone(at) for at in range(len(batch))]).double()
