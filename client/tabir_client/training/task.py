"""A round of local steps, from the broadcast model to the strategy's contribution."""

import math
import secrets
from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor

from tabir_client.training.clipping import Clipper
from tabir_core.data.records import Records
from tabir_core.job.settings import TrainingSettings
from tabir_core.models.learner import Learner
from tabir_core.models.manifest import widen
from tabir_core.privacy.gate import Gate
from tabir_core.seeds import derive_seed, seeded_torch
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, pack, unpack
from tabir_strategies.strategy import LocalResult, LocalRound, Strategy


class LocalTraining(SiteTask):
    def __init__(
        self,
        site: str,
        records: Records,
        learner: Learner,
        clipper: Clipper | None,
        strategy: Strategy,
        settings: TrainingSettings,
    ) -> None:
        self._site, self._records = site, records
        self._learner, self._clipper, self._strategy, self._settings = learner, clipper, strategy, settings
        self.rows = len(records)
        self.keeps_state = bool(strategy.initial_site_state(learner.read()["weights"].map(lambda w: w.to("meta"))))

    def releases(self, public_rows: int) -> tuple[float, int]:
        rate = min(1.0, self._settings.batch_size / public_rows)
        return rate, self._settings.local_steps or self._settings.epochs * math.ceil(
            public_rows / self._settings.batch_size
        )

    def contribute(
        self, broadcast: Mapping[str, Tensor], state: Tensors | None, round_number: int, gate: Gate | None
    ) -> tuple[Tensors, Tensors]:
        learner, strategy, device = self._learner, self._strategy, self._learner.device
        received = unpack(Tensors(broadcast).map(lambda tensor: tensor.to(device)), "buffers", "strategy")
        learner.write(received)
        learner.module.train()
        start = learner.as_held(received)
        own = (
            strategy.initial_site_state(start["weights"])
            if state is None
            else unpack(state.map(lambda t: t.to(device)))
        )
        local = LocalRound(
            round_number, start["weights"], unpack(received["strategy"]), own, self._settings.learning_rate
        )

        # Under DP, dropout must not follow a known seed: adding a record would shift every other record's mask.
        seed = secrets.randbits(63) if gate else derive_seed(self._settings.seed, "local", round_number, self._site)
        with seeded_torch(seed, device):
            result = self._descend(self._private_gradients(gate) if gate else self._gradients(), local)

        contribution, own = strategy.contribute(local, result)
        changes = (learner.read()["buffers"] - start["buffers"]).map(Tensor.double)
        packed = pack({"strategy": pack(contribution), "buffers": changes}), pack(own)
        return self._own_copy(packed[0]), self._own_copy(packed[1])

    def export(self, result: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._learner.export(result)

    def _descend(self, gradients: Iterator[Tensors], local: LocalRound) -> LocalResult:
        parameters = self._learner.parameters()
        weights = Tensors({name: parameter.detach() for name, parameter in parameters.items()})
        optimizer = _optimizer(list(parameters.values()), self._settings)
        total = local.start.zeros() if self._strategy.needs_mean_gradient else Tensors()
        steps = 0
        for gradient in gradients:
            for name, tensor in total.items():
                tensor += gradient[name]
            direction = self._strategy.correct(gradient.map(widen), weights.map(widen), local)
            for name, parameter in parameters.items():
                parameter.grad = direction[name].to(parameter.dtype)
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return LocalResult(weights.map(widen), steps, total / steps)

    def _gradients(self) -> Iterator[Tensors]:
        for positions in islice(self._batches(), self._settings.local_steps):
            batch = self._learner.prepare(self._records.take(positions))
            yield self._learner.gradient(self._learner.mean_loss(batch))

    def _batches(self) -> Iterator[Tensor]:
        """Shuffled epochs: as many as the job says, or without end where it counts steps."""
        size, epoch = self._settings.batch_size, 0
        # A lone last record joins the batch before it, since BatchNorm cannot train on one.
        cuts = list(range(size, self.rows - (size > 1), size))
        while self._settings.local_steps or epoch < self._settings.epochs:
            yield from torch.randperm(self.rows).tensor_split(cuts)
            epoch += 1

    def _private_gradients(self, gate: Gate) -> Iterator[Tensors]:
        """DP-SGD (Abadi et al., 2016). Nothing here depends on how many records a sample holds, not even none."""
        assert self._clipper is not None
        for _ in range(self.releases(gate.public_rows)[1]):
            clipped = self._clipper.clipped_sum(self._records, gate.sample(self.rows))
            yield gate.release(clipped, sensitivity=self._clipper.clip) / gate.expected_sample_size

    def _own_copy(self, tensors: Tensors) -> Tensors:
        """On the CPU, and apart from the module, which other simulated sites go on to train."""
        held = {tensor.untyped_storage().data_ptr() for tensor in self._learner.module.state_dict().values()}
        return tensors.map(lambda t: t.detach().to("cpu", copy=t.untyped_storage().data_ptr() in held))


def _optimizer(parameters: list[torch.nn.Parameter], settings: TrainingSettings) -> torch.optim.Optimizer:
    """New each round: moments from another starting point would be stale."""
    if settings.optimizer == "sgd":
        return torch.optim.SGD(
            parameters, settings.learning_rate, settings.momentum, weight_decay=settings.weight_decay
        )
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(parameters, settings.learning_rate, weight_decay=settings.weight_decay)
