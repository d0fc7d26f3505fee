"""Finds the misfits between a model's outputs and the labels that raise no error, but train the wrong thing."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tabir_client.training.clipping import forgetting
from tabir_core.data.facts import Facts
from tabir_core.data.records import Records, in_order
from tabir_core.errors import InputError
from tabir_core.job.code import blaming
from tabir_core.models.learner import Learner
from tabir_core.models.losses import ELEMENTWISE, default_loss, is_yes_or_no

ROWS = 5


def refuse_broadcasting(learner: Learner, records: Records, source: object) -> None:
    """Outputs of (n, 1) less targets of (n,) are (n, n), and a model that trains on that learns only their mean."""
    if learner.loss is default_loss:
        return
    with blaming(f"Running the model and its loss on the records of {source}"), torch.enable_grad():
        outputs, _, targets = _answers(learner, records)
        # So that whatever the loss makes of the outputs can be told from what it makes of the targets.
        marked = tree_map_only(
            Tensor, lambda own: own.detach().requires_grad_(own.is_floating_point()).clone(), outputs
        )
        with _RefusingCrosses():
            learner.loss(marked, targets)


def refuse_too_few_outputs(learner: Learner, facts: Facts, records: Records, source: object) -> None:
    """Binary cross-entropy takes a label of 2 without complaint."""
    if learner.loss is not default_loss:
        return
    with blaming(f"Running the model and its loss on the records of {source}"):
        outputs, _, targets = _answers(learner, records)
        if targets.is_floating_point() or facts.multilabel:
            return
        is_logit = is_yes_or_no(outputs, targets)
        known = 2 if is_logit else outputs.shape[1]
        if facts.classes and len(facts.classes) <= known:
            return  # the labels were held to these on loading
        last = max(int(batch.targets.max()) for batch in in_order(records))
    if last >= known:
        has = (
            "one output for a label, which tells only two classes apart" if is_logit else f"scores for {known} classes"
        )
        needed = max(last + 1, len(facts.classes or ()))
        raise InputError(
            f"The model has {has}, but the labels of {source} go from 0 to {last}. "
            f"Give it {needed} outputs, one for each class, or to predict a number store the labels as floats."
        )


def refuse_second_sigmoid(learner: Learner, records: Records, source: object) -> None:
    """Taken for a logit, no probability is below 0, so the model could never learn to say no."""
    if learner.loss is not default_loss:
        return
    with blaming(f"Running the model and its loss on the records of {source}"):
        outputs, logits, targets = _answers(learner, records)
    if logits is not outputs and not targets.is_floating_point() and is_yes_or_no(outputs, targets):
        raise InputError(
            "The model gives probabilities, and the default loss would take their sigmoid once more. "
            "Remove the model's last sigmoid or softmax, or set model.loss to a binary cross-entropy of probabilities."
        )


@torch.no_grad()
def _answers(learner: Learner, records: Records) -> tuple[Any, Any, Tensor]:
    """Outputs, logits and targets for `ROWS` records."""
    batch = learner.prepare(records.take(torch.arange(ROWS) % len(records)))
    with forgetting(learner.module.eval()):
        return *learner.outputs_and_logits(batch.inputs), batch.targets


class _RefusingCrosses(TorchFunctionMode):
    """Outputs may meet outputs and targets meet targets, as they do on purpose in a ranking or a Cox loss."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        crossed = next(((a, b) for a, b in permutations(tensors, 2) if _cross(a, b)), None)
        if not (crossed and func in ELEMENTWISE.values()):  # which would hide the square, or fail on it
            result = func(*args, **(kwargs or {}))
            if not (crossed and isinstance(result, Tensor) and _is_square(result, *crossed)):
                return result
        outputs, targets = (["n", *own.shape[1:]] for own in sorted(crossed, key=lambda own: not own.requires_grad))
        raise InputError(
            f"model.loss combines outputs of shape {outputs} with targets of shape {targets}, ".replace("'", "")
            + "which would compare each record's output with every record's target. "
            "Begin the loss with `outputs = outputs.reshape(targets.shape)`."
        )


def _cross(longer: Tensor, shorter: Tensor) -> bool:
    """Whether one is of the outputs, and broadcasting would put the other's records along an axis of their own."""
    return (
        longer.requires_grad != shorter.requires_grad
        and longer.dim() > shorter.dim() > 0
        and len(longer) == len(shorter) == ROWS
        and longer.shape[-shorter.dim()] == 1
    )


def _is_square(result: Tensor, longer: Tensor, shorter: Tensor) -> bool:
    return result.dim() == longer.dim() and len(result) == result.shape[-shorter.dim()] == ROWS
