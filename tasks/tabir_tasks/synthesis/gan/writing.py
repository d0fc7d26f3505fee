"""Writes synthetic images, a batch at a time: as arrays like the real ones, or as a folder of PNG files by class."""

import math
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from tabir_core.data.channels import has_channels_last
from tabir_core.errors import InputError
from tabir_core.storage import check_free_space, check_writable, replacing
from tabir_tasks.synthesis.gan.reading import Form

SHEET_COLUMNS, TILE, GAP, MARGIN = 16, 64, 2, 110
MOST_FILES, MOST_IMAGES = 1_000_000, 100_000_000


def sheet_beside(path: Path) -> Path:
    """Returns the path of the contact sheet for the images at `path`."""
    return path.with_name(f"{path.stem}-sheet.png")


def check_destination(path: Path, rows: int | None) -> None:
    """Raises InputError if the images could not be written, so that this is found before anything is spent."""
    check_writable(path)
    if path.is_dir() if _is_array(path) else path.suffix or path.is_file() or not path.name:
        raise InputError(f"Images go to an .npz file, or to a new folder with no dot in its name. {path} is neither.")
    if path.is_dir() and any(path.iterdir()):
        raise InputError(f"{path} is not empty. Choose a new folder.")
    if (rows or 0) > MOST_IMAGES:
        raise InputError(
            f"An .npz file takes {MOST_IMAGES:,} images and a folder {MOST_FILES:,}, not {rows:,}. Ask for fewer."
        )
    if not _is_array(path) and (rows or 0) > MOST_FILES:
        raise InputError(f"A folder takes {MOST_FILES:,} images, not {rows:,}. Write an .npz file.")
    check_writable(sheet := sheet_beside(path))
    if sheet.is_dir():
        raise InputError(f"{sheet} is a folder, where the images' contact sheet would go. Choose another name.")


def write_images(path: Path, form: Form, classes: Sequence[str], labels: Tensor, batches: Iterable[Tensor]) -> None:
    """Writes batches of 8-bit images to an .npz file, or to a folder with a subfolder for each class."""
    if _is_array(path):
        check_free_space(path, len(labels) * math.prod(form.stored) * (4 if form.as_floats else 1))
    with replacing(path, 0o644 if _is_array(path) else 0o755) as scratch:
        if _is_array(path):
            _write_arrays(scratch, form, classes, labels, batches)
        else:
            _write_files(scratch, classes, labels, batches)


def write_sheet(path: Path, rows: Mapping[str, Sequence[Tensor]]) -> None:
    """Writes a contact sheet beside `path`, with one labelled row of images for each class."""
    height, width = next(iter(rows.values()))[0].shape[1:]
    zoom = max(1, TILE // max(height, width))
    down, across = zoom * height + GAP, zoom * width + GAP
    sheet = Image.new("RGB", (MARGIN + across * max(map(len, rows.values())), down * len(rows) + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (name, images) in enumerate(rows.items()):
        pen.text((MARGIN - 8, (row + 0.5) * down), " ".join(name.split())[:14], "black", font, anchor="rm")
        for column, pixels in enumerate(images):
            tile = _picture(pixels).resize((zoom * width, zoom * height), Image.Resampling.NEAREST)
            sheet.paste(tile, (MARGIN + column * across, GAP + row * down))
    with replacing(sheet_beside(path)) as scratch:
        sheet.save(scratch)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _write_arrays(path: Path, form: Form, classes: Sequence[str], labels: Tensor, batches: Iterable[Tensor]) -> None:
    """Writes the images and their labels as an .npz file.

    Classes that are numbers stay those numbers. Any others are numbered in order, and named in `classes`.
    """
    with path.open("wb") as file:
        if all(name.isdecimal() and len(name) < 19 for name in classes):
            np.savez(file, y=np.array([int(name) for name in classes])[labels.numpy()])
        else:
            np.savez(file, y=labels.numpy(), classes=np.array(classes))
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w", force_zip64=True) as x:
        header = {"descr": "<f4" if form.as_floats else "|u1", "fortran_order": False}
        np.lib.format.write_array_header_1_0(x, header | {"shape": (len(labels), *form.stored)})
        for images in batches:
            images = images.permute(0, 2, 3, 1) if has_channels_last(form.stored) else images
            x.write((images / 255 if form.as_floats else images).numpy().tobytes())


def _write_files(folder: Path, classes: Sequence[str], labels: Tensor, batches: Iterable[Tensor]) -> None:
    if stray := [name for name in classes if Path(name).name != name or name.startswith(".") or not name]:
        raise InputError(f"The class {stray[0]!r:.80} cannot be a folder's name. Write an .npz file.")
    images, digits = (image for batch in batches for image in batch), len(str(len(labels)))
    for number, (label, pixels) in enumerate(zip(labels.tolist(), images, strict=True), 1):
        (own := folder / classes[label]).mkdir(parents=True, exist_ok=True)
        _picture(pixels).save(own / f"synthetic-{number:0{digits}d}.png")


def _picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
