"""A party's identity: its key, its certificate, and the authority that it trusts to name the others."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tabir_core.errors import InputError, ProtocolError
from tabir_core.storage import read_file, write_file

Role = Literal["site", "server"]

KEY, CERTIFICATE, AUTHORITY = "key.pem", "certificate.pem", "authority.pem"
USAGE = {"site": ExtendedKeyUsageOID.CLIENT_AUTH, "server": ExtendedKeyUsageOID.SERVER_AUTH}
LONGEST_CHAIN = 5
_ECDSA = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True)
class Peer:
    """A site, as its certificate describes it."""

    name: str
    key: ec.EllipticCurvePublicKey
    valid_until: datetime

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "Peer":
        """Checks what the certificate says, but not who signed it."""
        name, key = name_of(certificate), certificate.public_key()
        if role_of(certificate) != "site":
            raise ProtocolError(f"the certificate of {name!r} is not a site's, which is for client authentication only")
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise ProtocolError(f"the certificate of {name!r} does not hold an ECDSA P-256 key")
        if not is_site_name(name):
            raise ProtocolError(f"{name!r} cannot be a site's name")
        return cls(name, key, certificate.not_valid_after_utc)

    @property
    def fingerprint(self) -> str:
        """Of the key, so that it outlasts a renewed certificate."""
        key = self.key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        return hashlib.sha256(key).hexdigest()

    def signed(self, message: bytes, signature: bytes) -> bool:
        try:
            self.key.verify(signature, message, _ECDSA)
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class Identity:
    key: ec.EllipticCurvePrivateKey
    # Its own certificate first, then any intermediates.
    chain: tuple[x509.Certificate, ...]
    authority: tuple[x509.Certificate, ...]

    @classmethod
    def load(cls, folder: Path, role: Role) -> "Identity":
        if lacking := [name for name in (KEY, CERTIFICATE, AUTHORITY) if not (folder / name).exists()]:
            example = "DIR/server" if role == "server" else "DIR/sites/NAME"
            raise InputError(f"{folder} has no {lacking[0]}. Give the folder {example} that `tabir certs` wrote.")
        identity = cls(
            load_key(folder / KEY), load_certificates(folder / CERTIFICATE), load_certificates(folder / AUTHORITY)
        )
        if problem := identity._problem(role):
            raise InputError(f"{folder}: {problem}.")
        return identity

    def save(self, folder: Path) -> None:
        write_file(folder / KEY, key_pem(self.key), mode=0o600)
        write_file(folder / CERTIFICATE, certificates_pem(self.chain))
        write_file(folder / AUTHORITY, certificates_pem(self.authority))

    @cached_property
    def name(self) -> str:
        return name_of(self.chain[0])

    @cached_property
    def chain_der(self) -> tuple[bytes, ...]:
        return tuple(certificate.public_bytes(serialization.Encoding.DER) for certificate in self.chain)

    def sign(self, message: bytes) -> bytes:
        return self.key.sign(message, _ECDSA)

    def verify_site(self, chain_der: Sequence[bytes]) -> Peer:
        """The site that a relayed certificate names, if this party's own authority vouches for it."""
        peer = _verified_site(tuple(chain_der), self.authority)
        if peer.valid_until < datetime.now(UTC):
            raise ProtocolError(f"the certificate of {peer.name!r} has expired")
        return peer

    def _problem(self, role: Role) -> str | None:
        certificate, now = self.chain[0], datetime.now(UTC)
        if certificate.public_key() != self.key.public_key():
            return f"{KEY} is not the key of {CERTIFICATE}. Use the pair that was made together"
        if role_of(certificate) != role:
            return f"this is not a {role}'s certificate. Use the identity that was issued for the {role}"
        if certificate.not_valid_after_utc < now:
            return f"the certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}. Ask for a new one"
        if certificate.not_valid_before_utc > now:
            return f"the certificate is valid only from {certificate.not_valid_before_utc}. Check this machine's clock"
        if role == "site":
            try:
                self.verify_site(self.chain_der)
            except ProtocolError as error:
                return str(error)
        return None


@lru_cache(maxsize=4096)
def _verified_site(chain_der: tuple[bytes, ...], authority: tuple[x509.Certificate, ...]) -> Peer:
    if not 0 < len(chain_der) <= LONGEST_CHAIN:
        raise ProtocolError(f"a site's chain must have 1 to {LONGEST_CHAIN} certificates")
    policy = verification.PolicyBuilder().store(verification.Store(list(authority)))
    policy = policy.extension_policies(
        ca_policy=verification.ExtensionPolicy.permit_all().require_present(
            x509.BasicConstraints, verification.Criticality.AGNOSTIC, None
        ),
        ee_policy=verification.ExtensionPolicy.permit_all(),
    )
    try:
        certificate, *intermediates = map(x509.load_der_x509_certificate, chain_der)
        policy.build_client_verifier().verify(certificate, intermediates)
        return Peer.of(certificate)
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm, verification.VerificationError) as error:
        raise ProtocolError(f"{AUTHORITY} does not vouch for the site's certificate ({error})") from error


def is_site_name(name: str) -> bool:
    """Names become folders and stand in logs."""
    tidy = name.isprintable() and name == name.strip() and not name.startswith(".")
    return tidy and 0 < len(name.encode()) <= 64 and not set(name) & set("/\\")


def name_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else ""


def role_of(certificate: x509.Certificate) -> Role | None:
    """Whatever can serve is a server, so that a coordinator's certificate never passes for a site's."""
    usages = [u for e in certificate.extensions if isinstance(e.value, x509.ExtendedKeyUsage) for u in e.value]
    return "server" if USAGE["server"] in usages else "site" if USAGE["site"] in usages else None


def load_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(read_file(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError(f"{path} is not an unencrypted ECDSA P-256 key in PEM form. Make one with `tabir certs`.")
    return key


def load_certificates(path: Path) -> tuple[x509.Certificate, ...]:
    try:
        return tuple(x509.load_pem_x509_certificates(read_file(path)))
    except ValueError:
        raise InputError(f"{path} holds no certificate in PEM form. Copy it again from whoever issued it.") from None


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def certificates_pem(certificates: Sequence[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)
