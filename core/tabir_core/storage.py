"""Files that survive a crash: each is whole, or as it was before."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from tabir_core.errors import InputError, RunError

SCRATCH, LOCK = ".partial", ".lock"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact: "
            "free some space or mend the folder, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yields a scratch path to write; on success it durably takes the place of `path`."""
    # A folder, so that whatever a killed writer left behind goes with the next write.
    scratch = path.parent / SCRATCH
    partial = scratch / path.name
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.mkdir(mode=0o700, exist_ok=True)
            yield partial
            partial.chmod(mode)
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a folder that this user may write. Choose another.")


def write_file(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def append_file(path: Path, text: str) -> None:
    """A crash may leave part of the text, so the reader must be able to tell."""
    with writing(path):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def locked(folder: Path, mode: int = 0o777) -> Iterator[None]:
    """Creates the folder and keeps other processes out of it. The system frees the lock if this one dies."""
    lock = filelock.FileLock(folder / LOCK, timeout=0.3)  # `is_locked` holds it for an instant
    try:
        folder.mkdir(mode=mode, parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another tabir process. Stop it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose a folder this user may write.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Needs no right to write there."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
