"""No secure aggregation: the coordinator sees each contribution as it adds it."""

from collections.abc import Generator

import torch

from tabir_core.aggregation.hook import Aggregation, Attempt, Conversation, Payload, Sum
from tabir_core.tensors import Tensors

BLOCK = 1 << 16


class Plain(Aggregation):
    reveals_single_updates = True

    def protect(self, attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
        yield Payload(tensors=contribution)

    def recover(self, attempt: Attempt, sites: Conversation) -> Sum:
        # In float64, so that the order of arrival does not show in a float32 model.
        totals = {name: torch.zeros(spec.size, dtype=torch.float64) for name, spec in attempt.layout.items()}
        singles = {}

        def add(site: str, payload: Payload) -> None:
            weight = sites.weights[site]
            for name, total in totals.items():
                for part, values in zip(total.split(BLOCK), payload.tensors[name].flatten().split(BLOCK), strict=True):
                    part.add_(values.double(), alpha=weight)
            if sites.keep_singles:
                singles[site] = (weight, Tensors(payload.tensors))

        counted = sites.open(add, expect=attempt.layout)
        weight = sum(sites.weights[site] for site in counted)
        mean = {
            name: totals.pop(name).div_(weight).to(spec.dtype).view(spec.shape) for name, spec in attempt.layout.items()
        }
        return Sum(Tensors(mean), weight, tuple(counted), dict(sorted(singles.items())))
