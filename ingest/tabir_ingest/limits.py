"""Limits the size of a table or an array, so that a small file cannot fill the memory when it is unpacked."""

import zipfile
from pathlib import Path

from tabir_core.data.schema import MAX_COLUMNS
from tabir_core.errors import InputError

FREE_BYTES, FREE_WORKBOOK_BYTES, BYTES_PER_BYTE = 1 << 30, 16 << 20, 100
FREE_CELLS, CELLS_PER_BYTE = 3_000_000, 20


def max_unpacked_bytes(file_size: int, free: int = FREE_BYTES) -> int:
    """Returns what a compressed file may unpack to: `free`, or a multiple of its own size, whichever is more."""
    return max(free, BYTES_PER_BYTE * file_size)


def max_cells(file_size: int) -> int:
    """Returns how many cells a compressed table may have: `FREE_CELLS`, or a multiple of its size if that is more."""
    return max(FREE_CELLS, CELLS_PER_BYTE * file_size)


def check_columns(path: Path, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{path} has {count:,} columns, and a table may have {MAX_COLUMNS:,}. "
            "Remove those that are not needed, or save the numbers as an .npz file."
        )


def check_unpacked_bytes(path: Path, size: int, limit: int, fix: str) -> None:
    """Refuses a file that unpacks to more than `limit` bytes. `fix` tells the user what to do."""
    if size > limit:
        raise InputError(f"{path} unpacks to more than {limit >> 20:,} MiB, the limit for a file of its size. {fix}")


def check_compression(archive: zipfile.ZipFile) -> None:
    """Raises BadZipFile for methods such as bzip2, which `zipfile` unpacks without regard to the declared size."""
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
        raise zipfile.BadZipFile("it is compressed by another method than deflate")
