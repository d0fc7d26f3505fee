"""Keeps the effect of class weights in the job's own loss, such as `pos_weight`.

Clipping scales a large gradient to one norm, whatever its weight. So each record is clipped to its class's share of
the clip instead: its weight over the largest. A gradient that is not clipped stays the loss's own.
"""

from dataclasses import dataclass

from torch import Tensor

from tabir_core.devices import send
from tabir_core.models.meaning import Form, Kind, LossProbe, Meaning


@dataclass
class ClassShares:
    """Maps labels to the fraction of the clipping norm that their records get."""

    meaning: Meaning
    # By class, from 0 to 1.
    shares: Tensor

    @classmethod
    def of(cls, probe: LossProbe, form: Form) -> "ClassShares | None":
        """Measures the loss's class weights. Returns None if the loss does not weigh the classes."""
        weights = probe.class_weights(form)
        return None if weights is None else cls(probe.meaning(form), weights)

    def __call__(self, targets: Tensor) -> Tensor:
        """Returns each record's share of the clipping norm. It is never above 1, whatever the label."""
        self.shares = shares = send(self.shares, targets.device)
        labels = targets.reshape(len(targets), -1)
        if self.meaning.one_hot:
            return (labels.to(shares) * shares).sum(1).clamp(0, 1)
        if self.meaning.kind is Kind.CLASS_SCORES:
            return shares[labels[:, 0].long().clamp(0, len(shares) - 1)]
        return shares[0].lerp(shares[1], labels[:, 0].to(shares).clamp(0, 1))
