"""Who is calling, and whether they are still welcome. TLS has checked only who signed their certificate."""

from functools import lru_cache
from pathlib import Path

from cryptography import x509

from tabir_core.network.identity import Identity
from tabir_core.network.peer import Peer


class Doorkeeper:
    def __init__(self, identity: Identity, revocations: Path | None) -> None:
        self._identity = identity.heeding(revocations) if revocations else identity

    def site(self, certificate: bytes) -> str:
        """Raises ProtocolError for one that is of the wrong kind, has expired, is revoked or is not pinned."""
        return self._identity.vet(_peer(certificate)).name


@lru_cache(maxsize=4096)
def _peer(certificate: bytes) -> Peer:
    return Peer.of(x509.load_pem_x509_certificate(certificate))
