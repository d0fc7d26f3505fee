"""Trains CTGAN on a table's values."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tabir_core.data.schema import Schema
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import pack
from tabir_ingest.parse_values import Floats
from tabir_server.events import Listener, StepCompleted, ignore
from tabir_tasks.synthesis.ctgan.generator import Ctgan
from tabir_tasks.synthesis.ctgan.modes import Modes
from tabir_tasks.synthesis.ctgan.networks import NOISE, Critic, Forger, packed, relaxed
from tabir_tasks.synthesis.lattice import lattices_of

BATCH, LEARNING_RATE, BETAS, PENALTY = 250, 1e-3, (0.5, 0.9), 10.0
EPOCHS, FEWEST_STEPS, MOST_STEPS = 100, 1000, 4000
# The generator that is kept is a moving average over about this share of the steps, since a GAN circles its goal.
AVERAGED = 0.05
CALIBRATION_ROWS, CALIBRATION_STEPS = 10_000, 20


def train(
    schema: Schema, values: Floats, device: torch.device, steps: int | None = None, listener: Listener = ignore
) -> Ctgan:
    """Trains a generator. `values` has a row for each record, as `read_rows` reads them."""
    rng, lattices, modes, chosen, offsets = np.random.default_rng(0), [], [], [], [np.zeros((len(values), 0))]
    for finest, own in zip(lattices_of(schema), values.T, strict=True):
        lattice = finest.at_precision(np.bincount(finest.precisions(own).astype(int)).astype(float), 0)
        positions = lattice.positions(own)
        found = Modes.fitted(lattice, positions, rng)
        mode, offset = found.encode(positions, rng)
        lattices.append(lattice)
        modes.append(found)
        chosen.append(mode)
        offsets += [offset[:, None]] * lattice.is_ordered
    table = _Table(np.column_stack(chosen), np.hstack(offsets), list(map(len, modes)), device)
    steps = steps or min(max(EPOCHS * len(values) // BATCH, FEWEST_STEPS), MOST_STEPS)
    with seeded_torch(0, device):
        forger = _train_networks(table, steps, listener)
        _calibrate(forger, table)
    tensors = pack(
        {"forger": {name: tensor.cpu() for name, tensor in forger.state_dict().items()}}
        | {
            f"modes {at}": {name: torch.tensor(part) for name, part in asdict(each).items()}
            for at, each in enumerate(modes)
        }
    )
    tensors["steps"] = torch.tensor([lattice.step for lattice in lattices], dtype=torch.float64)
    return Ctgan(schema, tensors | {"rows": torch.tensor(len(values))})


class _Table:
    """Training by sampling: a column at random, one of its modes by the logarithm of its count, and a row with it.

    So rare modes are seen often. Those of numbers count too, which serves a table with no categories.
    """

    def __init__(self, modes: np.ndarray, offsets: Floats, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.offsets = sizes, torch.from_numpy(offsets).float().to(device)
        # Modes are numbered through all the columns.
        self._modes = torch.from_numpy(modes + np.cumsum([0, *sizes[:-1]])).to(device)
        self.counts = self._modes.flatten().bincount(minlength=sum(sizes))
        self._members = self._modes.flatten().argsort(stable=True) // len(sizes)
        self._firsts = self.counts.cumsum(0) - self.counts
        self._chances = torch.cat([own / own.sum() for own in self.counts.log1p().split(list(sizes))])

    def batch(self) -> tuple[Tensor, Tensor]:
        """Real rows, and for each the one-hot condition that it meets."""
        mode = self._chances.multinomial(BATCH, replacement=True)
        rows = self._members[self._firsts[mode] + torch.randint_like(mode, 1 << 62) % self.counts[mode]]
        empty = self.offsets.new_zeros(BATCH, len(self.counts))
        real = torch.cat([empty.scatter(1, self._modes[rows], 1.0), self.offsets[rows]], 1)
        return real, empty.scatter(1, mode[:, None], 1.0)


def _train_networks(table: _Table, steps: int, listener: Listener) -> Forger:
    device, offsets = table.offsets.device, table.offsets.shape[1]
    forger, critic = Forger(table.sizes, offsets).to(device), Critic(2 * sum(table.sizes) + offsets).to(device)
    average = AveragedModel(forger, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / (1 + AVERAGED * steps)), use_buffers=True)
    forging, judging = (
        torch.optim.Adam(net.parameters(), LEARNING_RATE, BETAS, fused=True) for net in (forger, critic)
    )
    for step in range(steps):
        rows, condition = table.batch()
        log_probabilities, offset = forger(torch.randn(BATCH, NOISE, device=device), condition)
        # One batch of fakes serves both steps, which saves a pass through the larger network.
        real, fake = packed(rows, condition), packed(relaxed(log_probabilities, offset), condition)

        judging.zero_grad()
        of_fake, of_real = critic(torch.cat([fake.detach(), real])).chunk(2)
        (of_fake.mean() - of_real.mean() + PENALTY * critic.penalty(real, fake.detach())).backward()
        judging.step()

        forging.zero_grad()
        condition_loss = -(torch.cat(log_probabilities).T * condition).sum() / BATCH
        (condition_loss - critic(fake).mean()).backward(inputs=list(forger.parameters()))
        forging.step()

        average.update_parameters(forger)
        listener(StepCompleted(step + 1, steps))
    return cast(Forger, average.module).eval()


@torch.no_grad()
def _calibrate(forger: Forger, table: _Table) -> None:
    """Training showed rare modes more often than they occur. This moves the biases until each is as common as it is."""
    real = table.counts / table.counts.sum() * len(table.sizes)
    condition = one_hot(real.multinomial(CALIBRATION_ROWS, replacement=True), len(real)).float()
    noise = torch.randn(CALIBRATION_ROWS, NOISE, device=real.device)
    log_probabilities, _ = forger(noise, condition)
    shift = torch.zeros_like(real)
    for _ in range(CALIBRATION_STEPS):
        shifted = zip(log_probabilities, shift[:, None].split(forger.sizes), strict=True)
        made = torch.cat([(logits + own).softmax(0).mean(1) for logits, own in shifted])
        shift += ((real + 1 / CALIBRATION_ROWS) / (made + 1 / CALIBRATION_ROWS)).log()
    forger.last.bias[: len(shift)] += shift
