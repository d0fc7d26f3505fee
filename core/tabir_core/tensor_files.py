"""Tensors on disk, as safetensors files with a format version and a checksum."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from tabir_core.errors import InputError, RunError
from tabir_core.storage import replacing
from tabir_core.tensors import Tensors, raw_bytes

FORMAT = 1


class DamagedFileError(RunError):
    """A file was cut short or altered."""


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "", mode: int = 0o644) -> None:
    """Writes tensors to a file atomically. `note` is text that is stored with them, and covered by the checksum."""
    separate = _unshared(tensors)
    metadata = {"format": "pt", "tabir_format": str(FORMAT), "note": note, "checksum": _checksum(separate, note)}
    with replacing(path, mode) as partial:
        try:
            safetensors.torch.save_file(separate, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load_tensors(path: Path) -> tuple[Tensors, str]:
    """Returns a file's tensors and its note. Raises DamagedFileError if it is unreadable or fails its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copied, so that nothing stays mapped to a file that will be replaced.
            tensors = Tensors({name: file.get_tensor(name).clone() for name in file.keys()})  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from error
    if metadata.get("tabir_format", str(FORMAT)) != str(FORMAT):
        raise InputError(f"{path} was written by a newer Tabir. Upgrade to open it.")
    note = metadata.get("note", "")
    if metadata.get("checksum") != _checksum(tensors, note):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match.")
    return tensors, note


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies the tensors that share memory, as tied weights do, since safetensors refuses those."""
    seen, separate = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu()
        storage = tensor.untyped_storage()
        whole = storage.data_ptr() not in seen and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        separate[name] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage.data_ptr())
    return separate


def _checksum(tensors: Mapping[str, Tensor], note: str) -> str:
    digest = xxhash.xxh3_64(note.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()
