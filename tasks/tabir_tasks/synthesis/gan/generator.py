"""Draws images from a trained GAN."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor

from tabir_core.data.schema import class_position
from tabir_core.errors import InputError
from tabir_core.seeds import seeded_torch
from tabir_tasks.synthesis.gan.networks import Forger, brightness
from tabir_tasks.synthesis.gan.reading import MOST_CLASSES, Form
from tabir_tasks.synthesis.gan.writing import SHEET_COLUMNS, check_destination, sheet_beside, write_images, write_sheet
from tabir_tasks.synthesis.saving import MOST_ROWS, save_generator

BATCH = 1024


class About(BaseModel, frozen=True):
    """The metadata that is saved with a GAN's weights.

    Attributes:
        form: How the images are stored.
        detail: The number of cosine frequencies along each side.
        classes: The names of the classes.
        shares: Each class's share of the images to draw.
        rows: The number of images to draw by default.
    """

    form: Form
    detail: PositiveInt
    classes: list[str] = Field(min_length=1, max_length=MOST_CLASSES)
    shares: list[PositiveFloat]
    rows: PositiveInt


class Gan:
    """A trained class-conditional image generator."""

    method = "gan"

    def __init__(self, about: About, weights: Mapping[str, Tensor]) -> None:
        if not about.form.is_supported or len(about.shares) != len(about.classes):
            raise ValueError("the images or their classes are malformed")
        self.about, self.rows = about, min(about.rows, MOST_ROWS)
        self._forger = Forger(about.form.shape, about.detail, len(about.classes)).eval()
        self._forger.load_state_dict(weights)

    def labels(self, rows: int, where: Sequence[str] = ()) -> Tensor:
        """Returns class indices in random order, with each class as near to its share as whole numbers allow."""
        edges = (torch.tensor(self.about.shares, dtype=torch.float64) * self._allowed(where)).cumsum(0)
        return torch.searchsorted(edges, (torch.randperm(rows).double() + 0.5) * edges[-1] / rows)

    @torch.no_grad()
    def draw(self, labels: Tensor) -> Iterator[Tensor]:
        """Yields batches of 8-bit images for these labels, with their channels first."""
        for part in labels.split(BATCH):
            yield (255 * brightness(self._forger(part)).clamp(0, 1)).round().byte()

    def write(self, path: Path, rows: int, where: Sequence[str] = (), seed: int | None = None) -> list[Path]:
        """Writes images, and beside them a contact sheet with each class's first few. Returns both paths."""
        check_destination(path, rows)
        firsts: list[list[Tensor]] = [[] for _ in self.about.classes]

        def noting_firsts(labels: Tensor) -> Iterator[Tensor]:
            for part, images in zip(labels.split(BATCH), self.draw(labels), strict=True):
                for label, row in enumerate(firsts):
                    if len(row) < SHEET_COLUMNS:
                        row += images[part == label][: SHEET_COLUMNS - len(row)].clone()
                yield images

        with seeded_torch(secrets.randbits(63) if seed is None else seed):
            labels = self.labels(rows, where)
            write_images(path, self.about.form, self.about.classes, labels, noting_firsts(labels))
        write_sheet(path, {name: row for name, row in zip(self.about.classes, firsts, strict=True) if row})
        return [path, sheet_beside(path)]

    def save(self, folder: Path) -> None:
        save_generator(folder, self.method, self._forger.state_dict(), images=self.about.model_dump())

    def _allowed(self, where: Sequence[str]) -> Tensor:
        allowed = torch.ones(len(self.about.classes), dtype=torch.bool)
        for condition in where:
            left, _, name = condition.partition("=")
            position = class_position(name.removeprefix("=").strip(), self.about.classes)
            if left.rstrip("!").strip().lower() not in ("class", "label", "y") or position is None:
                raise InputError(
                    f"For images, a condition is class=NAME or class!=NAME, not {condition!r}. "
                    f"The classes are: {', '.join(self.about.classes):.300}."
                )
            allowed &= (torch.arange(len(allowed)) == position) != left.endswith("!")
        if not allowed.any():
            raise InputError(f"No class meets {' and '.join(where)}. Widen the conditions.")
        return allowed
