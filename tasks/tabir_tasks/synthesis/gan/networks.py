"""The GAN's generator and discriminator. Both work on an image's lowest cosine frequencies.

DP's noise lands on each of the discriminator's weights, and a generator that can draw fine detail learns to draw that
noise. Few frequencies mean few weights, and nothing fine to draw.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus, softshrink

NOISE, CLASS_WIDTH, SLOPE = 32, 32, 0.2

# Channels, height and width.
Shape = tuple[int, int, int]


class Cosines(nn.Module):
    """A truncated discrete cosine transform: the first `detail` waves along each side, each of mean square one."""

    down: Tensor
    across: Tensor

    def __init__(self, shape: Shape, detail: int) -> None:
        super().__init__()
        for name, side in (("down", shape[1]), ("across", shape[2])):
            waves = torch.cos(math.pi * torch.arange(min(detail, side))[:, None] * (torch.arange(side) + 0.5) / side)
            self.register_buffer(name, waves / waves.square().mean(1, keepdim=True).sqrt(), persistent=False)
        self._spectrum, self._pixels = (shape[0], len(self.down), len(self.across)), shape[1] * shape[2]
        self.size = math.prod(self._spectrum)

    def amplitudes(self, images: Tensor) -> Tensor:
        """Returns each image's cosine coefficients, flattened."""
        return (self.down @ (images @ self.across.T)).flatten(1) / self._pixels

    def images(self, amplitudes: Tensor) -> Tensor:
        """Returns the images that have these cosine coefficients."""
        return (self.down.T @ amplitudes.view(-1, *self._spectrum)) @ self.across


class Forger(nn.Module):
    """The generator network. It draws an image of each given class, as the logits of its pixels."""

    def __init__(self, shape: Shape, detail: int, classes: int) -> None:
        super().__init__()
        self.cosines, self.classes = Cosines(shape, detail), nn.Embedding(classes, CLASS_WIDTH)
        self.layers = nn.Sequential(
            *(nn.Linear(NOISE + CLASS_WIDTH, 128), nn.BatchNorm1d(128), nn.LeakyReLU(SLOPE)),
            *(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.LeakyReLU(SLOPE)),
            nn.Linear(256, self.cosines.size),
        )

    def forward(self, labels: Tensor) -> Tensor:
        # A class that starts as loud as the noise drowns it, and each class collapses to one image.
        code = torch.cat([torch.randn(len(labels), NOISE, device=labels.device), 0.2 * self.classes(labels)], 1)
        return self.cosines.images(0.14 * self.layers(code))


def brightness(logits: Tensor) -> Tensor:
    """Maps logits to pixel values, so that black (0) and white (1) lie where the sigmoid still has a slope.

    The caller clamps values beyond them when it draws images.
    """
    return 1.2 * logits.sigmoid() - 0.1


def saturation(logits: Tensor) -> Tensor:
    """Returns a penalty on large logits. Without it, a pixel in the sigmoid's flat part could never come back."""
    return 15 * softshrink(logits, 3.0).square().mean()


class Discriminator(nn.Module):
    """A projection discriminator (Miyato and Koyama, 2018), which returns the log odds that an image is real.

    They are the sum of one score for all images and one for the image's class.
    """

    def __init__(self, amplitudes: int, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(amplitudes, width), nn.LeakyReLU(SLOPE), nn.Linear(width, 1 + classes))

    def forward(self, amplitudes: Tensor, one_hot: Tensor) -> Tensor:
        scores: Tensor = self.layers(amplitudes)
        return scores[:, 0] + (scores[:, 1:] * one_hot).sum(1)


def logistic_loss(log_odds: Tensor, truth: Tensor) -> Tensor:
    """Returns each image's logistic loss. `truth` is 1 for a real image, -1 for a fake, and 0 for no gradient."""
    return softplus(-truth * log_odds)
