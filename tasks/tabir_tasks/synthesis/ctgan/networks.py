"""The conditional generator and its packed critic. A row is its columns' one-hot modes, and then their offsets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

NOISE, WIDTH = 64, 256
TEMPERATURE = 0.2
# The critic judges this many rows together, so that it can see a lack of variety (Lin et al., 2018).
PACK = 10


class Forger(nn.Module):
    """The generator network, which maps noise and a condition vector to a row."""

    def __init__(self, sizes: Sequence[int], offsets: int) -> None:
        """Builds the network for columns with `sizes` modes each, of which `offsets` also have a numeric offset."""
        super().__init__()
        self.sizes, inputs = list(sizes), NOISE + sum(sizes)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs + before, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()) for before in (0, WIDTH)
        )
        self.last = nn.Linear(inputs + 2 * WIDTH, sum(sizes) + offsets)

    def forward(self, noise: Tensor, condition: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns each column's log-probabilities, and the offsets.

        The log-probabilities have a row for each mode, since softmax is quicker that way.
        """
        hidden = torch.cat([noise, condition], 1)
        for block in self.blocks:
            hidden = torch.cat([hidden, block(hidden)], 1)
        *logits, offsets = self.last(hidden).T.contiguous().tensor_split(torch.tensor(self.sizes).cumsum(0).tolist())
        return [each.log_softmax(0) for each in logits], offsets.tanh()


def relaxed(log_probabilities: Sequence[Tensor], offsets: Tensor) -> Tensor:
    """Samples rows with the Gumbel softmax, so that their modes are nearly one-hot and can be differentiated."""
    logits = torch.cat(list(log_probabilities))
    logits = (logits - (-torch.rand_like(logits).clamp_(min=1e-20).log()).log()) / TEMPERATURE
    parts = logits.split([len(each) for each in log_probabilities])
    # Chances far below the largest would be subnormal, and slow.
    return torch.cat([*((part - part.detach().amax(0)).clamp(min=-30).softmax(0) for part in parts), offsets]).T


class Critic(nn.Module):
    """The Wasserstein critic, which scores a pack of rows.

    The rows of a pack share the first layer, so what is learnt from one place in it holds for all ten.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.of_row = nn.Sequential(nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2))
        self.of_pack = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, 1))

    def forward(self, packs: Tensor) -> Tensor:
        scores: Tensor = self.of_pack(self.of_row(packs).sum(1) / PACK**0.5)
        return scores

    def penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        """Penalises a gradient norm other than 1 between real and fake packs (Gulrajani et al., 2017)."""
        between = real.lerp(fake, torch.rand(len(real), 1, 1, device=real.device)).requires_grad_()
        (slopes,) = torch.autograd.grad(self(between).sum(), between, create_graph=True)
        return torch.square(slopes.flatten(1).norm(dim=1) - 1).mean()


def packed(rows: Tensor, condition: Tensor) -> Tensor:
    """Joins each row with its condition vector, and groups the rows into packs of PACK."""
    return torch.cat([rows, condition], 1).view(len(rows) // PACK, PACK, -1)
