"""Identifies a caller, and checks that it may still take part. TLS has checked only who signed its certificate."""

from functools import lru_cache
from pathlib import Path

from cryptography import x509

from tabir_core.network.identity import Identity
from tabir_core.network.peer import Peer
from tabir_core.network.revocations import Serial


class Authorizer:
    """Checks callers' certificates against their expiry, the job's pins and the revocation list."""

    def __init__(self, identity: Identity, revocations: Path | None) -> None:
        self._identity = identity.heeding(revocations) if revocations else identity

    def peer(self, certificate: bytes) -> Peer:
        """Returns the site that a PEM certificate names. Raises ProtocolError if it is not a site's."""
        return _peer(certificate)

    def vet(self, peer: Peer) -> None:
        """Raises ProtocolError for a site whose certificate has expired, is revoked or is not pinned."""
        self._identity.vet(peer)

    def revoked_serials(self) -> frozenset[Serial]:
        return self._identity.revoked_serials()


@lru_cache(maxsize=4096)
def _peer(certificate: bytes) -> Peer:
    return Peer.of(x509.load_pem_x509_certificate(certificate))
