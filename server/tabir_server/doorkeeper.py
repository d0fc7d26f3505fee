"""Who is calling, and whether they are still welcome. TLS has checked only who signed their certificate."""

import logging
from functools import lru_cache
from pathlib import Path

from cryptography import x509

from tabir_core.errors import InputError
from tabir_core.network.identity import Identity
from tabir_core.network.peer import Peer

log = logging.getLogger(__name__)


class Doorkeeper:
    def __init__(self, identity: Identity, revocations: Path | None) -> None:
        self._identity = identity
        self._revocations = revocations
        self._read: tuple[int, ...] = ()

    def site(self, certificate: bytes) -> str:
        """Raises ProtocolError for one that is of the wrong kind, has expired, is revoked or is not pinned."""
        self._heed_changes()
        return self._identity.vet(_peer(certificate)).name

    def _heed_changes(self) -> None:
        if self._revocations is None:
            return
        try:
            facts = self._revocations.stat()
            if (version := (facts.st_ino, facts.st_ctime_ns, facts.st_size)) != self._read:
                self._read = version
                self._identity = self._identity.heeding(self._revocations)
        except OSError:
            pass  # there is no list, and what an earlier one revoked stays revoked
        except InputError as error:
            log.warning("%s The earlier list stays in force.", error)


@lru_cache(maxsize=4096)
def _peer(certificate: bytes) -> Peer:
    return Peer.of(x509.load_pem_x509_certificate(certificate))
