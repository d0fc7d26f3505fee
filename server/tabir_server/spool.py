"""Where an upload waits until it is whole, so that the coordinator's memory does not grow with the sites."""

import tempfile
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.tensors import Layout, raw_bytes

# An upload smaller than this never touches the disk.
IN_MEMORY_BYTES = 1 << 18


class Spool(Mapping[str, Tensor]):
    """Tensors in a nameless file, which goes when it is closed or the process dies. Each is read when asked for."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        self.layout = layout
        self._starts = dict(zip(layout, accumulate((spec.nbytes for spec in layout.values()), initial=0), strict=False))
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self

    def write(self, data: memoryview) -> None:
        self._file.write(data)

    def close(self) -> None:
        self._file.close()

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self.layout[name].shape, dtype=self.layout[name].dtype)
        self._file.seek(self._starts[name])
        self._file.readinto(raw_bytes(tensor))
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)
