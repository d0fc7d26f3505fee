"""Reads real images as records. Nothing that is kept about their form can depend on a single one of them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from tabir_core.data.channels import channels_first, has_channels_last
from tabir_core.data.records import Records
from tabir_core.data.schema import fold
from tabir_core.errors import InputError
from tabir_core.job.keys import DataSettings
from tabir_ingest.arrays import from_arrays, has_labels
from tabir_ingest.images import class_folders, described, image_paths, open_image, read_images
from tabir_tasks.synthesis.gan.networks import Shape

CHANNELS, SHORTEST_SIDE, LONGEST_SIDE, MOST_CLASSES = (1, 3), 4, 128, 256


class Form(BaseModel, frozen=True):
    """The shape and type in which the real images were stored, and in which synthetic ones are written."""

    stored: tuple[int, int] | tuple[int, int, int]
    as_floats: bool = False

    @property
    def shape(self) -> Shape:
        """One image's channels, height and width."""
        return channels_first(self.stored)

    @property
    def is_supported(self) -> bool:
        channels, *sides = self.shape
        return channels in CHANNELS and all(SHORTEST_SIDE <= side <= LONGEST_SIDE for side in sides)


@dataclass(frozen=True)
class RealImages:
    """The images that a GAN trains on.

    Attributes:
        records: The images, which have the form's `shape` and values from 0 to 1.
        labels: Each image's class index.
        names: The name of every class that a label could stand for.
        form: How the images were stored.
    """

    records: Records
    labels: Tensor
    names: list[str]
    form: Form


def read_real(path: Path, shape: Shape | None = None, person: str | None = None) -> RealImages:
    """Reads an .npz file or a folder of images.

    A folder's images are scaled to `shape`. In an .npz file, `person` names the array of people's ids.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise InputError(f"gan learns from an .npz file or a folder of images, and {path} is neither.")
    if person if path.is_dir() else shape:
        raise InputError("--shape is for a folder of images, and --unit for an .npz file. Leave out the other's.")
    return _from_folder(path, shape) if path.is_dir() else _from_arrays(path, person)


def _from_folder(folder: Path, shape: Shape | None) -> RealImages:
    form, classes = _checked(Form(stored=shape or _common_shape(folder)), folder), class_folders(folder)
    # A class has its own folder's name, whatever others there are. Or one image in a new folder could rename it.
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(fold(name), name)) != name:
            raise InputError(f"{folder / other} and {folder / name} name the same class. Merge them, or rename one.")
    data = DataSettings(shape=list(form.shape))
    data = described([folder], data) if len(classes) > 1 else data.model_copy(update={"classes": classes or None})
    if len(names := data.class_names or ["0"]) > MOST_CLASSES:
        raise InputError(f"{folder} has {len(names)} classes, and gan takes {MOST_CLASSES}. Merge some.")
    records = read_images(folder, data, labelled=bool(classes))
    return RealImages(records, records.targets, names, form)


def _common_shape(folder: Path) -> Shape:
    shapes: dict[Shape, Path] = {}
    for path in image_paths(folder):
        image = open_image(path)
        shapes[1 if image.mode in ("1", "L", "LA") else 3, image.height, image.width] = path
        if len(shapes) > 1:
            which = " and ".join(f"{path} is {'x'.join(map(str, shape))}" for shape, path in shapes.items())
            raise InputError(f"{which}. Say what to scale all images to, such as --shape 3x32x32.")
    if not shapes:
        raise InputError(f"{folder} holds no images.")
    return next(iter(shapes))


def _from_arrays(path: Path, person: str | None) -> RealImages:
    records = from_arrays(path, person, labelled=has_labels(path))
    x, y = records.inputs, records.targets
    if x.dim() not in (3, 4) or not x.numel():
        raise InputError(f"{path}: x has shape {list(x.shape)}. Store images as (count, [channels,] height, width).")
    form = _checked(Form(stored=x.shape[1:], as_floats=x.is_floating_point()), path)
    if not (x.min() >= 0 and x.max() <= (1 if form.as_floats else 255)):
        raise InputError(
            f"{path}: x runs from {x.min():.3g} to {x.max():.3g}. Store pixels as uint8, or as floats from 0 to 1."
        )
    if not form.as_floats and x.max() == 1:
        raise InputError(f"{path}: x holds only 0 and 1, which of 255 would be black. Store it as floats.")
    if y.dim() != 1 or not torch.isin(y, torch.arange(MOST_CLASSES)).all():
        raise InputError(f"{path}: y must hold one class for each image, numbered from 0 to {MOST_CLASSES - 1}.")
    x = (x.permute(0, 3, 1, 2) if has_channels_last(form.stored) else x).reshape(-1, *form.shape)
    records = replace(records, inputs=(x.float() if form.as_floats else x.byte()).contiguous(), targets=y.long())
    return RealImages(records, records.targets, [str(label) for label in range(MOST_CLASSES)], form)


def _checked(form: Form, path: Path) -> Form:
    if not form.is_supported:
        raise InputError(
            f"gan takes images of 1 or 3 channels and {SHORTEST_SIDE} to {LONGEST_SIDE} pixels a side, not "
            f"{'x'.join(map(str, form.stored))}. Scale those of {path}" + " with --shape 3x32x32" * path.is_dir() + "."
        )
    return form
