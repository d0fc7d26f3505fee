"""The sum of per-record gradients, each scaled down to a norm of at most `clip`."""

import warnings
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from tabir_core.data.records import Batch, Records
from tabir_core.models.learner import Learner
from tabir_core.models.losses import default_loss
from tabir_core.models.manifest import widen
from tabir_core.tensors import Tensors


class Clipper(ABC):
    def __init__(self, learner: Learner, clip: float, micro_batch: int) -> None:
        self.learner = learner
        self.clip = clip
        # Records taken at once. It bounds memory, and changes nothing else.
        self.micro_batch = micro_batch

    def clipped_sum(self, records: Records, positions: Tensor) -> Tensors:
        total = self.learner.read()["weights"].zeros()
        for part in positions.split(self.micro_batch) if len(positions) else ():
            self.add(total, self.learner.prepare(records.take(part)))
        return total

    @abstractmethod
    def add(self, total: Tensors, batch: Batch) -> None: ...

    def _add_clipped(self, total: Tensors, gradients: Tensors) -> None:
        """`gradients` have one record in each row. A record whose gradient is not finite adds nothing."""
        rows = {name: widen(gradient).reshape(len(gradient), -1) for name, gradient in gradients.items()}
        norms = torch.stack([row.norm(dim=1).double() for row in rows.values()]).norm(dim=0)
        scales = (self.clip / norms).clamp(max=1).nan_to_num(0)
        for name, row in rows.items():
            total[name] += (scales.to(row.dtype) @ row.nan_to_num(0, 0, 0)).view_as(total[name])


class OneByOne(Clipper):
    """A pass for each record. Slow, but right for any model, and the measure of every other way."""

    def add(self, total: Tensors, batch: Batch) -> None:
        for row in range(len(batch)):
            gradient = self.learner.gradient(self.learner.mean_loss(batch[row : row + 1]))
            self._add_clipped(total, gradient.map(lambda tensor: tensor[None]))


class OpacusHooks(Clipper):
    """One pass for a micro-batch, from which Opacus's hooks build each record's gradient."""

    def __init__(self, learner: Learner, clip: float, micro_batch: int) -> None:
        from opacus import GradSampleModule

        super().__init__(learner, clip, micro_batch)
        for layer in learner.module.modules():
            if getattr(layer, "inplace", False) is True:
                layer.inplace = False  # type: ignore[assignment]  # backward hooks forbid it; results are the same
        self._hooks = GradSampleModule(learner.module, loss_reduction="sum", strict=False)

    def add(self, total: Tensors, batch: Batch) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                record_losses(self.learner, batch).sum().backward()
            found = {
                name: getattr(parameter, "grad_sample", None) for name, parameter in self.learner.parameters().items()
            }
        finally:
            self._hooks.zero_grad(set_to_none=True)
        gradients = Tensors({name: gradient for name, gradient in found.items() if gradient is not None})
        if any(len(gradient) != len(batch) for gradient in gradients.values()):
            raise RuntimeError("a layer's first dimension is not the batch, so its records cannot be told apart")
        self._add_clipped(total, gradients)


def record_losses(learner: Learner, batch: Batch) -> Tensor:
    """A user's loss is shown one record at a time, so that it cannot mix them."""
    outputs = learner.predict(batch.inputs)
    if learner.loss is default_loss:
        return default_loss(outputs, batch.targets)
    alone: Tensor = torch.vmap(lambda output, target: learner.loss(output[None], target[None]).mean())(
        outputs, batch.targets
    )
    return alone
