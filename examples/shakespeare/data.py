"""Reads a UTF-8 text file as records of LENGTH characters, each with the next characters as its target.

A record is a stretch of the file, so that is what the guarantee covers: not a speech, a play or an author.
"""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

LENGTH = 32


class Characters:
    """ASCII, which is public. An alphabet read from a site's text would be a release."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode("ascii", "replace"))

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode("ascii")


def load(path: Path) -> TensorDataset:
    text = torch.tensor(Characters().encode(path.read_text("utf-8-sig")))
    records = text.unfold(0, LENGTH + 1, LENGTH + 1)
    return TensorDataset(records[:, :-1], records[:, 1:])
