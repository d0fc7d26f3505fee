"""A secret that every site holds and the coordinator never does, for aggregation methods that need one."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, Field, ValidationError

from tabir_core.errors import InputError
from tabir_core.storage import read_file, write_file

SHARED_KEY = "shared.key"


class _Stored(BaseModel):
    format: Literal[1]
    secret: str = Field(pattern="^[0-9a-f]{64}$")


@dataclass(frozen=True)
class SharedKey:
    """A symmetric key that all sites hold and the coordinator does not. `SharedKey()` makes a new one.

    Attributes:
        secret: The key's 32 bytes. Use `derive` to get a key for a particular purpose.
    """

    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    @classmethod
    def find(cls, folder: Path) -> "SharedKey | None":
        """Loads the shared key from a site's identity folder.

        Args:
            folder: The identity folder.

        Returns:
            The key, or None if the folder has none.

        Raises:
            InputError: The key's file is unreadable, damaged, or from a newer Tabir.
        """
        if not (path := folder / SHARED_KEY).exists():
            return None
        try:
            return cls(bytes.fromhex(_Stored.model_validate_json(read_file(path)).secret))
        except ValidationError:
            raise InputError(f"{path} is damaged, or from a newer Tabir. Get it again from another site.") from None

    def save(self, folder: Path) -> None:
        """Writes the key to a site's identity folder, readable only by its owner.

        Args:
            folder: The identity folder.

        Raises:
            InputError: The folder already holds a different key.
        """
        if (held := self.find(folder)) not in (None, self):
            raise InputError(
                f"{folder} holds the shared key {held.fingerprint}, and this is {self.fingerprint}. "
                f"To replace it, delete {folder / SHARED_KEY} first."
            )
        write_file(folder / SHARED_KEY, _Stored(format=1, secret=self.secret.hex()).model_dump_json() + "\n", 0o600)

    def derive(self, purpose: bytes) -> bytes:
        """Derives a key for one purpose, with HKDF-SHA256.

        Args:
            purpose: A label that no other use of the shared key has.

        Returns:
            32 bytes that reveal nothing about this key, or about the keys for other purposes.
        """
        return HKDF(hashes.SHA256(), 32, b"tabir shared key", purpose).derive(self.secret)

    @property
    def fingerprint(self) -> str:
        """A short identifier by which sites can compare their keys. It is not secret."""
        return self.derive(b"fingerprint")[:8].hex()
