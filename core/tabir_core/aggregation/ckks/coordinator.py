"""The coordinator's half of ckks: it adds ciphertexts as they arrive, and has one site decrypt their sum."""

import logging
from collections import Counter

import torch
from torch import Tensor

from tabir_core.aggregation.ckks import ciphertexts, slots
from tabir_core.aggregation.hook import Attempt, AttemptError, Conversation, Payload, Sum
from tabir_core.errors import ProtocolError
from tabir_core.tensors import Spec

log = logging.getLogger(__name__)

FINGERPRINT_BYTES = 8


def recover(attempt: Attempt, sites: Conversation) -> Sum:
    count = slots.row_count(attempt.layout)

    # 1. Find the key that most sites hold. One ciphertext under another would spoil the whole sum.
    held: dict[str, bytes] = {}

    def take_fingerprint(site: str, payload: Payload) -> None:
        if len(payload.body) != FINGERPRINT_BYTES:
            raise ProtocolError("the answer is not a shared key's fingerprint")
        held[site] = payload.body

    present = sites.open(take_fingerprint)
    ((common, _),) = Counter(held[site] for site in present).most_common(1)
    if others := [f"{site} holds {held[site].hex()}" for site in present if held[site] != common]:
        log.warning(
            "The sites' shared keys differ: %s, and the rest %s. Give all one, with `tabir certs share` or `seal`.",
            ", ".join(others),
            common.hex(),
        )

    # 2. Add. The other sites are asked too, so that they learn why they are left out.
    total = ciphertexts.zeros(count)

    def add(site: str, payload: Payload) -> None:
        if held[site] != common:
            raise ProtocolError("the ciphertexts are under another key")
        ciphertexts.check(payload.tensors, count)  # all of them first, since half an addition cannot be undone
        for name, piece in total.items():
            ciphertexts.add(piece, payload.tensors[name])

    counted = sites.ask(dict.fromkeys(present, Payload(common)), add, expect=ciphertexts.layout(count))

    # 3. Ask one site after another to decrypt. Each attempt starts with any of them, which spreads the work.
    request = Payload(bytes(map(set(counted).__contains__, attempt.cohort)), total)
    expect, decrypted = {"sum": Spec((count, slots.WIDTH), torch.int64)}, list[Tensor]()
    first, weight = int.from_bytes(attempt.binding()) % len(counted), sum(sites.weights[site] for site in counted)
    for site in counted[first:] + counted[:first]:
        if sites.ask({site: request}, lambda _, answer: decrypted.append(answer.tensors["sum"]), expect, least=0):
            return Sum(slots.decode(decrypted.pop(), weight, attempt), weight, tuple(counted))
    raise AttemptError("no site decrypted the sum, so all have left or a site's ciphertexts are faulty")
