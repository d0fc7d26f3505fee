"""Buffers uploads on disk until they are complete, so that the coordinator's memory does not grow with the sites."""

import io
import queue
import tempfile
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from tabir_core.tensors import Layout, layout_bytes, raw_bytes
from tabir_server.limits import TRANSFERS_AT_ONCE

# An upload smaller than this never touches the disk.
IN_MEMORY_BYTES = 1 << 18


class SpoolFiles:
    """A pool of anonymous temporary files, which vanish with the process.

    A few are reused, since fresh pages are slow to allocate.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._idle = queue.LifoQueue[BinaryIO](TRANSFERS_AT_ONCE)

    def take(self) -> BinaryIO:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return tempfile.TemporaryFile(buffering=0, dir=self.folder)

    def give_back(self, file: BinaryIO) -> None:
        file.seek(0)
        try:
            self._idle.put_nowait(file)
        except queue.Full:
            file.close()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


class Spool(Mapping[str, Tensor]):
    """A sink for one upload, and then a mapping of its tensors that reads each only when it is asked for."""

    def __init__(self, layout: Layout, files: SpoolFiles) -> None:
        self.layout = layout
        self._starts = dict(zip(layout, accumulate((spec.nbytes for spec in layout.values()), initial=0), strict=False))
        self._files = files if layout_bytes(layout) > IN_MEMORY_BYTES else None
        self._file: BinaryIO | None = self._files.take() if self._files else io.BytesIO()

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self

    def write(self, data: memoryview) -> None:
        assert self._file is not None
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        if self._files and self._file:
            self._files.give_back(self._file)
        self._file = None

    def __getitem__(self, name: str) -> Tensor:
        if self._file is None:
            raise RuntimeError("an upload's tensors can be read only while its receiver runs")
        tensor = torch.empty(self.layout[name].shape, dtype=self.layout[name].dtype)
        self._file.seek(self._starts[name])
        unread = raw_bytes(tensor)
        while unread:  # one read takes at most 2 GB
            unread = unread[self._file.readinto(unread) :]  # type: ignore[attr-defined]
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)
