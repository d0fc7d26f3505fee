"""Trains many small sites in one batched call, where a step would otherwise be mostly Python's overhead.

It is for plain SGD without DP on a chain of linear layers, and gives what the sites would reach one by one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tabir_core.data.records import Records, TensorRecords
from tabir_core.devices import send
from tabir_core.models.chains import POINTWISE, is_stock_chain
from tabir_core.models.losses import default_loss
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.tensors import Tensors
from tabir_ingest.splits import Partitions
from tabir_simulation.scenario import site_index
from tabir_strategies.strategy import LocalResult, LocalRound
from tabir_tasks.training.builder import Training
from tabir_tasks.training.site import LocalTraining, batches, local_seed

# A group's weights should stay in the processor's cache.
GROUP_BYTES = 16 << 20
SMALLEST_GROUP, LARGEST_GROUP, LARGEST_BATCH = 8, 128, 128


def group_size(training: Training, partitions: Sequence[Records]) -> int:
    """How many sites to train at once; 1 if this job cannot be, or would not gain."""
    settings, learner, strategy = training.job.settings, training.learner, training.strategy
    steps = settings.training
    is_plain = steps.optimizer == "sgd" and not (steps.momentum or steps.weight_decay or steps.precision != "full")
    is_passive = not (strategy.corrects_gradients or strategy.needs_mean_gradient or training.keeps_site_state)
    has_extras = steps.class_weights or settings.data.augment or steps.flower_client
    if settings.private or has_extras or not (is_plain and is_passive and learner.loss is default_loss):
        return 1
    if not (
        isinstance(partitions, Partitions)
        and isinstance(partitions.whole, TensorRecords)
        and _is_chain(training, partitions.whole)
    ):
        return 1
    size = min(LARGEST_GROUP, settings.cohort, GROUP_BYTES // sum(w.nbytes for w in learner.weights().values()))
    return size if size >= SMALLEST_GROUP and steps.batch_size <= LARGEST_BATCH else 1


def _is_chain(training: Training, records: TensorRecords) -> bool:
    module, weights = training.learner.module, training.learner.weights()
    if type(module) is not nn.Sequential or records.targets.dim() > 1 + records.targets.is_floating_point():
        return False
    layers = list(module)
    flattens = type(layers[0]) is nn.Flatten and (layers[0].start_dim, layers[0].end_dim) == (1, -1)
    return (
        (flattens or records.inputs.dim() == 2)
        and all(type(layer) in (nn.Linear, *POINTWISE) for layer in layers[flattens:])
        and len(layers) == len(list(module.children()))
        and is_stock_chain(module)
        and weights.keys() == module.state_dict().keys()  # none is frozen or tied
        and all(tensor.dtype in (torch.float32, torch.float64) for tensor in weights.values())
    )


class Company:
    """An attempt's cohort, in the order in which it will be asked. A group is trained when its first site is."""

    def __init__(self, training: Training, partitions: Partitions, cohort: list[str], size: int) -> None:
        self._training, self._partitions = training, partitions
        self._groups = {
            site: cohort[at : at + size] for at in range(0, len(cohort), size) for site in cohort[at : at + size]
        }
        self._results: dict[str, LocalResult] = {}

    def member(self, site: str) -> LocalTraining:
        training, records = self._training, self._partitions[site_index(site)]
        task = _Member(site, records, training.learner, None, training.strategy, training.job.settings.training, False)
        task.company = self
        return task

    def result(self, site: str, local: LocalRound) -> LocalResult:
        if site not in self._results:
            self._results = self._train(self._groups[site], local)
        return self._results.pop(site)

    def _train(self, group: list[str], local: LocalRound) -> dict[str, LocalResult]:
        weights = local.start.map(lambda w: w.expand(len(group), *w.shape).clone(memory_format=torch.contiguous_format))
        plans = [self._batches(site, local.round) for site in group]
        for positions in zip_longest(*plans, fillvalue=torch.zeros(0, dtype=torch.int64)):
            self._step(weights, positions, local.learning_rate)
        each = zip(group, plans, zip(*(stack.unbind() for stack in weights.values()), strict=True), strict=True)
        return {
            site: LocalResult(Tensors(zip(weights, own, strict=True)), len(plan), Tensors()) for site, plan, own in each
        }

    def _batches(self, site: str, round_number: int) -> list[Tensor]:
        """As positions among all sites' records."""
        settings, own = self._training.job.settings.training, self._partitions[site_index(site)].positions
        generator = torch.Generator().manual_seed(local_seed(settings, round_number, site))
        return [own.index_select(0, batch) for batch in batches(len(own), settings, generator)]

    def _step(self, weights: Tensors, positions: Sequence[Tensor], rate: float) -> None:
        """Every tensor has one site in each row. A short batch is filled up with blank records, of no weight."""
        learner, padded = self._training.learner, pad_sequence(list(positions), batch_first=True, padding_value=-1)
        batch = learner.prepare(self._partitions.whole.take(padded.flatten().clamp(min=0)))
        is_real = send(padded >= 0, learner.device)
        x, uses = batch.inputs.view(*padded.shape, -1), list[_Use]()
        if len({len(own) for own in positions}) > 1:
            x = x * is_real[:, :, None]
        for name, layer in learner.module.named_children():
            if isinstance(layer, nn.Linear):
                weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
                output = x @ weight.mT if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)
                uses.append(_Use(weight, bias, x.detach(), output.requires_grad_()))
                x = output.clone()  # the next layer may work in place
            elif not isinstance(layer, nn.Flatten):
                x = layer(x)
        losses = default_loss(x.flatten(0, 1), batch.targets).view(padded.shape)
        loss = ((losses * is_real).sum(1) / is_real.sum(1).clamp(min=1)).sum()
        for use, backprop in zip(uses, torch.autograd.grad(loss, [use.output for use in uses]), strict=True):
            use.weight.baddbmm_(backprop.mT, use.inputs, alpha=-rate)  # the gradient itself is never written out
            if use.bias is not None:
                use.bias.sub_(backprop.sum(1), alpha=rate)


@dataclass(frozen=True)
class _Use:
    weight: Tensor
    bias: Tensor | None
    inputs: Tensor
    output: Tensor


class _Member(LocalTraining):
    company: Company

    def _train(self, received: dict[str, Tensors], local: LocalRound, mechanism: NoiseMechanism | None) -> LocalResult:
        return self.company.result(self._site, local)
