"""No secure aggregation: the coordinator sees each contribution as it adds it."""

from collections.abc import Generator, Sequence

import torch

from tabir_core.aggregation.hook import Aggregation, Attempt, Conversation, Payload, Sum
from tabir_core.tensors import Tensors

BLOCK = 1 << 18


class Plain(Aggregation):
    reveals_single_updates = True

    def protect(self, attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
        answer = [Payload(tensors=contribution)]
        del contribution  # a simulation holds a whole cohort of these generators
        yield answer.pop()

    def recover(self, attempt: Attempt, sites: Conversation) -> Sum:
        # In float64, so that the order of arrival does not show in a float32 model.
        totals = {name: torch.zeros(spec.shape, dtype=torch.float64) for name, spec in attempt.layout.items()}
        singles = {}

        def add(site: str, payload: Payload) -> None:
            weight = sites.weights[site]
            for name, total in totals.items():
                for part, values in zip(_blocks(total), _blocks(payload.tensors[name]), strict=True):
                    part.add_(values, alpha=weight)
            if sites.keep_singles:
                singles[site] = (weight, Tensors(payload.tensors))

        counted = sites.open(add, expect=attempt.layout)
        weight = sum(sites.weights[site] for site in counted)
        mean = {name: totals.pop(name).div_(weight).to(spec.dtype) for name, spec in attempt.layout.items()}
        return Sum(Tensors(mean), weight, tuple(counted), dict(sorted(singles.items())))


def _blocks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """torch widens the whole of what it adds, so a large tensor goes a part at a time."""
    return tensor.flatten().split(BLOCK) if tensor.numel() > BLOCK else [tensor]
