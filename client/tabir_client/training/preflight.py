"""Checks a model on dummy records before any real one is used, and picks a way to clip that is right for it."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._pytree import tree_leaves, tree_map

from tabir_client.training.clipping import Clipper, OneByOne, OpacusHooks
from tabir_core.data.records import Batch
from tabir_core.errors import InputError
from tabir_core.job.code import blaming
from tabir_core.models.learner import Learner
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import Tensors, layout_bytes, layout_of

log = logging.getLogger(__name__)

MICRO_BATCH_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}
LARGEST_MICRO_BATCH = 512
DUMMIES = 5


def preflight(learner: Learner, example: Batch, clip: float) -> Clipper:
    """Only the shapes and types of `example` are used."""
    with seeded_torch(0, learner.device), blaming("Running the model on dummy records"):
        probe = _probe(learner)
        dummies, others = (learner.prepare(_dummies(example)) for _ in range(2))
        _refuse_batch_statistics(probe.module)
        _refuse_memory(probe, dummies, others)
        _refuse_mixing(probe, dummies, others)
        _refuse_mixing_loss(probe, dummies)
        size = MICRO_BATCH_BYTES[learner.device.type] // _bytes_per_record(probe, dummies)
        micro_batch = max(1, min(LARGEST_MICRO_BATCH, size))
        if problem := _disagreement(OpacusHooks, probe, dummies):
            log.info("Gradients are clipped one record at a time, which is slower: %s.", problem)
            return OneByOne(learner, clip, micro_batch)
    return OpacusHooks(learner, clip, micro_batch)


def _probe(learner: Learner) -> Learner:
    """A copy in training mode, moved off its initial weights: a layer that starts at zero would hide what it is fed."""
    probe = copy.deepcopy(learner)
    probe.module.train()
    with torch.no_grad():
        for parameter in probe.parameters().values():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return probe


def _dummies(example: Batch) -> Batch:
    def like(tensor: Tensor) -> Tensor:
        shape = (DUMMIES, *tensor.shape[1:])
        if tensor.is_floating_point():
            return torch.rand(shape, dtype=tensor.dtype)
        # Zeros and ones are valid as classes, tokens and masks. No record's mask is left empty.
        values = torch.randint(2, shape)
        if values[0].numel() > 1:
            values.view(DUMMIES, -1)[:, 0] = 1
        return values.to(tensor.dtype)

    targets = like(example.targets)
    if not targets.is_floating_point() and targets.dim() == 1:
        targets = torch.arange(DUMMIES) % 2
    return Batch(tree_map(like, example.inputs), targets)


def _refusal(name: str, layer: nn.Module, fault: str, fix: str) -> InputError:
    where = f"Layer {name!r}" if name else "The model"
    return InputError(f"{where} ({type(layer).__name__}) {fault}, which DP-SGD cannot protect. {fix}")


def _refuse_batch_statistics(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        # Frozen or not, affine or not: what matters is where the statistics come from.
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise _refusal(
                name, layer, "normalises each record by the others", "Replace it with nn.GroupNorm or nn.LayerNorm."
            )
        if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
            raise _refusal(name, layer, "keeps statistics of the records", "Set track_running_stats=False.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq):
            raise _refusal(
                name, layer, "rescales the rows that a batch uses", "Remove max_norm and scale_grad_by_freq."
            )


def _refuse_memory(probe: Learner, dummies: Batch, others: Batch) -> None:
    def tensors() -> dict[str, Tensor]:
        return {
            name: t.detach().clone() for name, t in (*probe.module.named_parameters(), *probe.module.named_buffers())
        }

    before, first = tensors(), _trace(probe, dummies)
    _trace(probe, others)
    for path, after in tensors().items():
        # A buffer that appears on the first pass is a cache if it then stays as it is, which the check below settles.
        if path in before and not _same(before[path], after, tolerance=0):
            name, _, tensor = path.rpartition(".")
            fix = f"Stop it changing {tensor!r} in forward, or remove the layer."
            raise _refusal(name, probe.module.get_submodule(name), "keeps statistics of the records", fix)
    if (culprit := _first_difference(first, _trace(probe, dummies), slice(None))) is not None:
        fix = "Make its output depend only on its input and its weights."
        raise _refusal(culprit, probe.module.get_submodule(culprit), "remembers earlier records", fix)


def _refuse_mixing(probe: Learner, dummies: Batch, others: Batch) -> None:
    """Each record's output must stay as it is when every other record changes."""
    expected = _trace(probe, dummies)
    for row in range(DUMMIES):

        def among_others(own: Tensor, other: Tensor, row: int = row) -> Tensor:
            mixed = other * (4 if other.is_floating_point() and row % 2 else 1)  # so that a maximum moves too
            mixed[row] = own[row]
            return mixed.to(own.dtype)

        batch = Batch(tree_map(among_others, dummies.inputs, others.inputs), dummies.targets)
        if (culprit := _first_difference(expected, _trace(probe, batch), slice(row, row + 1))) is not None:
            fix = "Make it treat each record by itself; a sequence layer may need batch_first=True."
            raise _refusal(culprit, probe.module.get_submodule(culprit), "mixes the records of a batch", fix)


@torch.no_grad()
def _refuse_mixing_loss(probe: Learner, dummies: Batch) -> None:
    outputs, targets = probe.predict(dummies.inputs), dummies.targets
    alone = [
        probe.loss(tree_map(lambda t, i=i: t[i : i + 1], outputs), targets[i : i + 1]).mean() for i in range(DUMMIES)
    ]
    if not _same(probe.loss(outputs, targets).mean(), torch.stack(alone).mean()):
        raise InputError(
            "model.loss on a batch is not the mean of its value on each record, which DP-SGD needs. "
            'Return one loss for each record (reduction="none"), and compare no record with another.'
        )


def _trace(probe: Learner, batch: Batch) -> list[tuple[str, list[Tensor]]]:
    """Each layer's outputs in the order in which they were made, the model's own last, with dropout held still."""
    trace: list[tuple[str, list[Tensor]]] = []

    def note(name: str, output: Any) -> None:
        trace.append((name, [leaf.detach().clone() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]))

    layers = probe.module.named_modules()
    hooks = [layer.register_forward_hook(lambda _, __, out, name=name: note(name, out)) for name, layer in layers]
    try:
        with seeded_torch(1, probe.device):
            probe.predict(batch.inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return trace


def _first_difference(
    one: list[tuple[str, list[Tensor]]], two: list[tuple[str, list[Tensor]]], rows: slice
) -> str | None:
    """The model's own output decides. Inner layers, whose first dimension may be anything, only help to name it."""

    def differ(a: list[Tensor], b: list[Tensor]) -> bool:
        pairs = ((x, y) for x, y in zip(a, b, strict=False) if x.dim() and len(x) == DUMMIES)
        return any(not _same(x[rows], y[rows], tolerance=0.01) for x, y in pairs)

    if not differ(one[-1][1], two[-1][1]):
        return None
    return next((name for (name, a), (_, b) in zip(one, two, strict=False) if differ(a, b)), "")


def _same(a: Tensor, b: Tensor, tolerance: float = 1.0) -> bool:
    """Equal but for rounding, on the scale of the larger entries. `tolerance` scales what is allowed."""
    if a.shape != b.shape or not a.is_floating_point() or a.numel() == 0:
        return torch.equal(a, b)
    scale = float(a.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=0, atol=tolerance * torch.finfo(a.dtype).eps ** 0.5 * scale, equal_nan=True)


def _bytes_per_record(probe: Learner, dummies: Batch) -> int:
    """Its gradient, held twice over while it is clipped, and its share of the layers' outputs and their gradients."""
    activations = sum(tensor.nbytes for _, outputs in _trace(probe, dummies) for tensor in outputs)
    return 2 * layout_bytes(layout_of(probe.read()["weights"])) + 3 * activations // DUMMIES


def _disagreement(kind: type[Clipper], probe: Learner, dummies: Batch) -> str | None:
    """Why this way of clipping cannot be trusted with the model, if it cannot."""

    def clipped(clipper: Clipper, batch: Batch) -> Tensors:
        total = probe.read()["weights"].zeros()
        with _without_dropout(clipper.learner.module):
            clipper.add(total, batch)
        return total

    clip = 1e-3  # small enough that every record's norm matters
    try:
        candidate = kind(copy.deepcopy(probe), clip, DUMMIES)
        candidate.add(probe.read()["weights"].zeros(), dummies)
        # Two sizes, since a dimension may equal one of them by chance.
        results = [(clipped(candidate, batch), batch) for batch in (dummies, dummies[:2])]
    except Exception as error:
        return f"the faster way fails on this model ({type(error).__name__}: {error!s:.200})"
    allowed = clip * max(torch.finfo(p.dtype).eps for p in probe.parameters().values()) ** 0.5
    for found, batch in results:
        gaps = (found - clipped(OneByOne(probe, clip, 1), batch)).map(torch.linalg.vector_norm)
        name = max(gaps, key=lambda name: float(gaps[name].nan_to_num(torch.inf)))
        if not gaps[name] <= allowed * len(batch):
            return f"the faster way gets {name!r} wrong"
    return None


@contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    rates = [
        (layer, key, getattr(layer, key))
        for layer in module.modules()
        for key in ("p" if isinstance(layer, nn.modules.dropout._DropoutNd) else "dropout",)
        if isinstance(getattr(layer, key, None), float)
    ]
    for layer, key, _ in rates:
        setattr(layer, key, 0.0)
    try:
        yield
    finally:
        for layer, key, rate in rates:
            setattr(layer, key, rate)
