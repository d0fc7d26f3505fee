"""A site's half of ckks: it encrypts its contribution, and may then be asked to decrypt the sum, once."""

import hashlib
import math
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from tabir_core.aggregation.ckks import ciphertexts, slots
from tabir_core.aggregation.ckks.ciphertexts import DEGREE
from tabir_core.aggregation.ckks.seal import SCALE, Cipher
from tabir_core.aggregation.codec import check_range
from tabir_core.aggregation.hook import Attempt, Payload
from tabir_core.errors import ProtocolError
from tabir_core.privacy.randomness import SecureRandom
from tabir_core.tensors import Tensors

# The flood's deviation on a polynomial's coefficient, where each site's error has 3.2. A float64 can hold little more
# and still fill the lowest bits. On a decoded number it comes to an eighth of a step.
FLOOD = 2.0**46
# A tag is 32 bits in this unit: small enough to cost the values no precision. Decoding errs by about 2^-49 at worst.
TAG_UNIT, TOLERANCE = 2.0**-48, 2.0**-44


def protect(attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
    me, shared_key, count = attempt.identity.name, attempt.identity.shared_key, slots.row_count(attempt.layout)
    assert shared_key is not None
    check_range(contribution, attempt.layout, "ckks")

    # 1. Say which key this site holds.
    request = yield Payload(bytes.fromhex(shared_key.fingerprint))
    if (theirs := request.body.hex()) != shared_key.fingerprint:
        raise ProtocolError(
            f"this site's shared key is {shared_key.fingerprint}, and others hold {theirs:.16}. "
            "Give every site the same one, with `tabir certs share` or `seal`, and start it again"
        )

    # 2. Encrypt, under a key that is this attempt's alone. Whatever a decryption might tell of it ends with it.
    seed = shared_key.derive(b"ckks " + attempt.binding())
    answer = [Payload(tensors=_encrypted(seed, slots.encode(contribution, weight, attempt), _tags(seed, me, count)))]
    del contribution  # a simulation holds a whole cohort of these generators
    request = yield answer.pop()

    # 3. Decrypt the sum. The request has a byte for each site of the cohort, which is set if it is in the sum.
    listed = [site for site, is_in in zip(attempt.cohort, request.body, strict=False) if is_in]
    if len(request.body) != len(attempt.cohort) or len(listed) < attempt.quorum or me not in listed:
        raise ProtocolError(f"the sum to decrypt is not over a quorum of {attempt.quorum} that includes this site")
    ciphertexts.check(request.tensors, count)
    tags = sum((_tags(seed, site, count) for site in listed), torch.zeros(count, dtype=torch.float64))
    yield Payload(tensors={"sum": _decrypted(seed, ciphertexts.each(request.tensors), tags)})


def _encrypted(seed: bytes, rows: Tensor, tags: Tensor) -> Tensors:
    cipher, pieces = Cipher(seed), ciphertexts.zeros(len(rows))
    for ciphertext, row, tag in zip(ciphertexts.each(pieces), rows, tags, strict=True):
        ciphertext.copy_(cipher.encrypt(torch.cat([row, tag[None]])))
    return pieces


def _decrypted(seed: bytes, total: list[Tensor], tags: Tensor) -> Tensor:
    """A ciphertext and its exact decryption give the key away (Li and Micciancio, 2021), so its error is drowned.

    The flood goes in before decryption. All that follows, floating point included, sees only the flooded polynomial.
    """
    cipher, random = Cipher(seed), SecureRandom()
    steps = torch.empty(len(total), slots.WIDTH, dtype=torch.int64)
    for row, ciphertext, tag in zip(steps, total, tags, strict=True):
        (normals,) = random.normals(DEGREE, torch.device("cpu"))
        flood = cipher.encrypt(normals * (FLOOD * math.sqrt(DEGREE / 2) / SCALE))
        values, found = cipher.decrypt(ciphertexts.add(flood, ciphertext)).split(slots.WIDTH)
        if not ((found - tag).abs() <= TOLERANCE and values.abs().max() <= 1 + TOLERANCE):
            raise ProtocolError("what it was given to decrypt is not the sum of the listed sites' contributions")
        row.copy_(values.div_(slots.STEP).round_())
    return steps


def _tags(seed: bytes, site: str, count: int) -> Tensor:
    """A site's secret mark on each of its ciphertexts. Their sum shows whose ciphertexts were added, and how often."""
    words = np.frombuffer(hashlib.shake_256(seed + b"tags " + site.encode()).digest(4 * count), "<u4")
    return torch.from_numpy(words * TAG_UNIT)
