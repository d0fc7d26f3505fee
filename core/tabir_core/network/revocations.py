"""A revocation list on disk, which may change while its party runs."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from tabir_core.errors import InputError
from tabir_core.network import pem

log = logging.getLogger(__name__)

# The issuer and the serial number, by which a revocation list names a certificate.
Serial = tuple[x509.Name, int]


def serial_of(certificate: x509.Certificate) -> Serial:
    return certificate.issuer, certificate.serial_number


def serial_text(serial: Serial) -> str:
    """Returns a short hash that identifies a certificate, for a checkpoint to store."""
    issuer, number = serial
    return hashlib.sha256(issuer.rfc4514_string().encode() + b"\0%d" % number).hexdigest()[:32]


class RevocationFile:
    """Tracks every certificate that a revocation list has named since the party started.

    A certificate stays revoked even if the file is deleted or replaced.
    """

    def __init__(self, path: Path, issuers: Sequence[x509.Certificate]) -> None:
        """Raises InputError if the file exists, and is not a list that one of the `issuers` signed."""
        self._path, self._issuers = path, issuers
        self._serials = frozenset[Serial]()
        self._version: tuple[int, ...] = ()
        self._read_if_changed()

    def serials(self) -> frozenset[Serial]:
        """Returns the revoked serials, after reading the file again if it has changed."""
        try:
            self._read_if_changed()
        except InputError as error:
            log.warning("%s The earlier list stays in force.", error)
        return self._serials

    def _read_if_changed(self) -> None:
        try:
            facts = self._path.stat()
        except OSError:
            return
        if (version := (facts.st_ino, facts.st_ctime_ns, facts.st_size)) == self._version:
            return
        try:
            listed = pem.load_revocations(self._path, self._issuers)
            self._serials |= {(listed.issuer, entry.serial_number) for entry in listed}
        finally:
            self._version = version  # last, so that no other thread takes the old serials for the new file's
