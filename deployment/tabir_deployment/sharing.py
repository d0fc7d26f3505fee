"""Distributes the sites' shared key: by writing it into local folders, or by one site encrypting it for another."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, ConfigDict, ValidationError

from tabir_core.errors import InputError, ProtocolError
from tabir_core.network import pem
from tabir_core.network.authority import new_key
from tabir_core.network.identity import Identity
from tabir_core.network.peer import Peer, key_fingerprint, roles_of
from tabir_core.network.shared_key import SHARED_KEY, SharedKey
from tabir_core.storage import read_file, write_file

PURPOSE = b"tabir sealed shared key 1"
# Each box has a key of its own.
NONCE = bytes(12)


class _Sealed(BaseModel):
    """The shared key, encrypted for one site and signed by another.

    Attributes:
        format: The version of this file's format.
        sender: The sender's certificates, in DER form.
        recipient: The fingerprint of the recipient's key.
        point: The public half of an ephemeral ECDH key.
        box: The shared key, encrypted with AES-GCM.
        signature: The sender's signature of `statement`.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1]
    sender: tuple[bytes, ...]
    recipient: str
    point: bytes
    box: bytes
    signature: bytes = b""

    @property
    def statement(self) -> bytes:
        return b" ".join([PURPOSE, *(part.hex().encode() for part in (self.recipient.encode(), self.point, self.box))])


def share(folders: Sequence[Path]) -> tuple[SharedKey, list[Path]]:
    """Writes one shared key to each site's folder that lacks it, and returns the key and those folders.

    It is the key that some of the sites hold already, or else a new one.
    """
    sites = [site for folder in folders for site in _sites_in(folder)]
    held = {site: key for site in sites if (key := SharedKey.find(site))}
    if len(set(held.values())) > 1:
        found = ", ".join(f"{site} holds {key.fingerprint}" for site, key in held.items())
        raise InputError(f"The shared keys differ: {found}. Delete {SHARED_KEY} wherever it is the wrong one.")
    key, lacking = next(iter(held.values()), SharedKey()), [site for site in sites if site not in held]
    for site in lacking:
        key.save(site)
    return key, lacking


def seal(own: Identity, certificate: Path, out: Path) -> Peer:
    """Encrypts the shared key for the site with that certificate, writes it to `out`, and returns that site.

    Anyone may carry the file, even the coordinator.
    """
    if own.shared_key is None:
        raise InputError(f"{own.name} has no {SHARED_KEY} to seal. One site makes it, with `tabir certs share`.")
    if out.exists():
        raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    certificate = certificate / pem.CERTIFICATE if certificate.is_dir() else certificate
    chain = [link.public_bytes(serialization.Encoding.DER) for link in pem.load_certificates(certificate)]
    recipient, once = _vetted(own, chain, certificate), new_key()
    point = once.public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
    box = _cipher(once, recipient.key, point).encrypt(NONCE, own.shared_key.secret, None)
    sealed = _Sealed(format=1, sender=own.chain_der, recipient=recipient.fingerprint, point=point, box=box)
    sealed.signature = own.sign(sealed.statement)
    write_file(out, sealed.model_dump_json() + "\n")
    return recipient


def unseal(own: Identity, path: Path) -> tuple[SharedKey, Peer]:
    """Decrypts a file that `seal` wrote, and returns the shared key and the site that sent it.

    The sender's signature is checked, since an unsigned key might be one that the coordinator had chosen.
    """
    damaged = InputError(f"{path} is not a key as `tabir certs seal` wrote it. Ask for it again.")
    try:
        sealed = _Sealed.model_validate_json(read_file(path))
    except ValidationError:
        raise damaged from None
    if not (sender := _vetted(own, sealed.sender, path)).signed(sealed.statement, sealed.signature):
        raise damaged
    if sealed.recipient != key_fingerprint(own.chain[0]):
        raise InputError(f"{path} was sealed for another site's key. Send {sender.name} this site's {pem.CERTIFICATE}.")
    try:
        once = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), sealed.point)
        return SharedKey(_cipher(own.key, once, sealed.point).decrypt(NONCE, sealed.box, None)), sender
    except (ValueError, InvalidTag):
        raise damaged from None


def _sites_in(folder: Path) -> list[Path]:
    """Returns the sites' identity folders: all that `tabir certs issue` wrote under `folder`, or else `folder`."""
    sites = sorted(folder.glob("sites/[!.]*")) or [folder]
    for site in sites:
        if not ((site / pem.KEY).exists() and (site / pem.CERTIFICATE).exists()):
            raise InputError(
                f"{site} is not a site's own folder, with {pem.KEY} and {pem.CERTIFICATE}. Where each site made its "
                "own key, one of them runs `tabir certs share` on its folder, and `seal` for each of the others."
            )
        if "site" not in roles_of(pem.load_certificates(site / pem.CERTIFICATE)[0]):
            raise InputError(f"{site} is a coordinator's, which must never hold the shared key. Name only sites.")
    return sites


def _vetted(own: Identity, chain: Sequence[bytes], source: Path) -> Peer:
    try:
        return own.verify_site(chain)
    except ProtocolError as error:
        raise InputError(
            f"{source}: the shared key passes only between this federation's sites, but {error}."
        ) from None


def _cipher(own: ec.EllipticCurvePrivateKey, other: ec.EllipticCurvePublicKey, point: bytes) -> AESGCM:
    return AESGCM(HKDF(hashes.SHA256(), 32, point, PURPOSE).derive(own.exchange(ec.ECDH(), other)))
