"""Saves a generator as one file of tensors, with a note that says how to read them."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from tabir_core.tensor_files import save_tensors

FILE, FORMAT = "generator.safetensors", 1
# The most rows that a generator draws, unless more are asked for.
MOST_ROWS = 1_000_000


def save_generator(folder: Path, method: str, tensors: Mapping[str, Tensor], **about: object) -> None:
    save_tensors(folder / FILE, tensors, json.dumps({"format": FORMAT, "method": method, **about}))
