"""The sum of per-record gradients, each scaled down to a norm of at most `clip`.

Whichever way it is computed, the model cannot mix records and keeps nothing from them. So one record moves the sum by
at most `clip` whatever the model does, and whatever weights the coordinator chose.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from tabir_client.training.clipping.gradients import Explicit, RecordGradients
from tabir_client.training.clipping.tape import BatchedPass
from tabir_core.data.records import Batch, Records
from tabir_core.data.units import Units
from tabir_core.devices import send
from tabir_core.models.learner import Learner
from tabir_core.models.manifest import widen
from tabir_core.privacy.gate import Gate
from tabir_core.tensors import Tensors

log = logging.getLogger(__name__)

# So that no row falls to the code that a kernel has for a remainder.
ROW_MULTIPLE = 8


class Clipper:
    def __init__(
        self, learner: Learner, clip: float, micro_batch: int, *, batched: bool = True, channels_last: bool = False
    ) -> None:
        self.learner = learner
        self.clip = clip
        # Records taken at once. It bounds memory, and changes nothing else.
        self.micro_batch = micro_batch - micro_batch % ROW_MULTIPLE or micro_batch
        self.batched = BatchedPass(learner, channels_last) if batched else None
        self._parameters = learner.parameters()
        self._has_warned = False

    def clipped_sum(
        self, records: Records, positions: Tensor, usual: int | None = None, portions: Tensor | None = None
    ) -> Tensors:
        """`usual` is a size that few samples exceed, from public figures alone. `portions` apply after clipping."""
        total, size = Tensors(), self._pass_size(usual or self.micro_batch)
        for start in range(0, len(positions), size):
            part = slice(start, start + size)
            for clipped in self._clipped_parts(
                records, positions[part], size, None if portions is None else portions[part]
            ):
                total.update({name: total[name].add_(t) if name in total else t for name, t in clipped.items()})
        return self.completed(total)

    def release(self, records: Records, units: Units, gate: Gate) -> Tensors:
        """The noised sum over a fresh sample. A person adds the mean of their records' clipped gradients."""
        positions, portions = units.records_of(gate.sample(len(units)))
        return gate.release(self.clipped_sum(records, positions, gate.usual_sample_size, portions), self.clip)

    def _pass_size(self, usual: int) -> int:
        """Every pass has this many rows, however many records there are.

        Kernels round differently for different shapes, and weights can be made to amplify that. One record more would
        then change the others' gradients too.
        """
        even_share = math.ceil(usual / math.ceil(usual / self.micro_batch))
        return min(self.micro_batch, ROW_MULTIPLE * math.ceil(even_share / ROW_MULTIPLE))

    def completed(self, total: Mapping[str, Tensor]) -> Tensors:
        """With zeros for the parameters that no record used."""
        return Tensors({n: total[n] if n in total else torch.zeros_like(widen(p)) for n, p in self._parameters.items()})

    def together(self, batch: Batch, count: int | None = None, portions: Tensor | None = None) -> Tensors:
        """From one pass over the whole batch (book-keeping; Bu et al., 2023), of which the first `count` count."""
        assert self.batched is not None
        with nullcontext() if self.batched.is_stock else forgetting(self.learner.module):
            gradients = self.batched.gradients(batch)
        counted = {name: gradient.first(count) for name, gradient in gradients.items()}
        return self._clip(counted, self.learner.weights_of(batch.targets[:count]), portions)

    def alone(self, record: Batch, portion: Tensor | None = None) -> Tensors:
        """From a pass over a single record: slow, but possible for any model, and the measure of the other way."""
        with forgetting(self.learner.module):
            gradient = self.learner.gradient(self.learner.mean_loss(record))
        explicit = {name: Explicit(widen(tensor)[None]) for name, tensor in gradient.items()}
        return self._clip(explicit, self.learner.weights_of(record.targets), portion)

    def _clipped_parts(
        self, records: Records, positions: Tensor, size: int, portions: Tensor | None
    ) -> Iterator[Tensors]:
        """An error that ended the round would show that a certain record was sampled, so that record adds nothing."""
        if self.batched:
            try:
                padded = torch.cat([positions, positions[:1].expand(size - len(positions))])
                yield self.together(self.learner.prepare(records.take(padded)), len(positions), portions)
                return
            except Exception as error:
                self._warn("A batch is clipped one record at a time", error)
        for at, position in enumerate(positions.split(1)):
            try:
                yield self.alone(
                    self.learner.prepare(records.take(position)), None if portions is None else portions[at, None]
                )
            except Exception as error:
                self._warn("A record is left out of a step", error)

    @torch.no_grad()
    def _clip(self, gradients: Mapping[str, RecordGradients], *factors: Tensor | None) -> Tensors:
        """`factors` apply after clipping, which would otherwise undo them."""
        if not gradients:
            return Tensors()
        squares = torch.stack([gradient.squared_norms() for gradient in gradients.values()]).sum(0, dtype=torch.float64)
        scales = (self.clip * squares.rsqrt()).clamp(max=1).nan_to_num(0)
        for factor in factors:
            scales = scales if factor is None else scales * send(factor, scales.device)
        # A record whose gradient is not finite has a scale of zero, which would not yet cancel a NaN.
        # A GPU is not asked whether there is one, since the answer would stall it.
        if not squares.is_cpu or not math.isfinite(squares.sum()):
            gradients = {name: gradient.finite() for name, gradient in gradients.items()}
        return Tensors({n: g.weighted_sum(scales).reshape(self._parameters[n].shape) for n, g in gradients.items()})

    def _warn(self, what: str, error: Exception) -> None:
        if not self._has_warned:
            log.warning("%s, after %s: %s. Further cases are not logged.", what, type(error).__name__, error)
        self._has_warned = True


@contextmanager
def forgetting(module: nn.Module) -> Iterator[None]:
    """Undoes whatever a pass assigns to a layer or writes to a buffer."""
    layers = list(module.modules())
    tables = [(table, table.copy()) for layer in layers for table in (vars(layer), layer._buffers)]
    buffers = [(b, b._version, b.clone()) for layer in layers for b in layer._buffers.values() if b is not None]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for buffer, version, values in buffers:
            if buffer._version != version:
                buffer.detach().copy_(values)
