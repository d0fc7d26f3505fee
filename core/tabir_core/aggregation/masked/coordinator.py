"""The coordinator's half of masking: it relays, adds, and removes the masks that did not cancel."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from google.protobuf.message import Message

from tabir_core.aggregation.hook import Attempt, Conversation, Payload, Sum
from tabir_core.aggregation.masked import keys, ring, shamir
from tabir_core.errors import ProtocolError
from tabir_core.network.message import parse
from tabir_core.network.peer import Peer
from tabir_core.tensors import layout_of
from tabir_protos.masking_pb2 import Advert, Adverts, OpenShares, SealedShares, Signatures, Survivors

MAX_ADVERT_BYTES = 8 << 10


def recover(attempt: Attempt, sites: Conversation) -> Sum:
    # Each answer is checked as the sites will check it, so that one faulty site drops out alone.
    adverts: dict[str, Advert] = {}
    peers: dict[str, Peer] = {}
    sealed: dict[str, dict[str, bytes]] = {}
    signatures: dict[str, bytes] = {}
    opened: dict[str, dict[str, bytes]] = {}
    probe, binding = X25519PrivateKey.generate(), attempt.binding()

    # 1. Collect keys.
    def take_advert(site: str, payload: Payload) -> None:
        if len(payload.body) > MAX_ADVERT_BYTES:
            raise ProtocolError(f"the keys and certificates exceed {MAX_ADVERT_BYTES} bytes")
        advert = parse(Advert, payload.body)
        peers[site] = keys.check_advert(attempt, binding, site, advert)
        keys.agree(probe, advert.channel_key)
        keys.agree(probe, advert.mask_key)
        adverts[site] = advert

    sites.open(take_advert)
    session, points = keys.session_of(binding, adverts), keys.points(adverts)

    # 2. Relay them, and collect sealed shares.
    def take_sealed(site: str, payload: Payload) -> None:
        boxes = dict(parse(SealedShares, payload.body).by_site)
        sealed[site] = _one_each(boxes, adverts.keys() - {site}, keys.SEALED_BYTES)

    maskers = sites.ask(_to_each(adverts, Adverts(by_site=adverts)), take_sealed)

    # 3. Relay those, and add the masked words as they arrive.
    total = np.zeros(ring.word_count(attempt.layout), np.uint64)
    pieces = ring.pieces(total)

    def add(site: str, payload: Payload) -> None:
        for name, piece in pieces.items():
            words = piece.numpy().view(np.uint64)
            words += payload.tensors[name].numpy().view(np.uint64)

    def post_for(site: str) -> Payload:
        boxes = {sender: sealed[sender][site] for sender in maskers if sender != site}
        return Payload(SealedShares(by_site=boxes).SerializeToString())

    survivors = sites.ask({site: post_for(site) for site in maskers}, add, expect=layout_of(pieces))

    # 4. Have the survivors agree on who they are.
    statement = keys.survivors_statement(session, survivors)

    def take_signature(site: str, payload: Payload) -> None:
        if not peers[site].signed(statement, payload.body):
            raise ProtocolError("the signature is not of this survivor list")
        signatures[site] = payload.body

    signers = sites.ask(_to_each(survivors, Survivors(sites=survivors)), take_signature)

    # 5. Collect shares. Remove the survivors' self masks, and their pair masks with the sites that dropped.
    def take_opened(site: str, payload: Payload) -> None:
        opened[site] = _one_each(dict(parse(OpenShares, payload.body).by_site), maskers, shamir.SHARE_BYTES)

    holders = sites.ask(_to_each(signers, Signatures(by_site=signatures)), take_opened)[: attempt.quorum]
    for site in maskers:
        secret = shamir.combine({points[holder]: opened[holder][site] for holder in holders})
        if site in survivors:
            ring.apply_masks(total, [(keys.self_mask(secret, session, site), -1)])
        else:
            key = X25519PrivateKey.from_private_bytes(secret)
            ring.apply_masks(total, [keys.pair_mask(key, session, site, peer, adverts[peer]) for peer in survivors])

    weight = sum(sites.weights[site] for site in survivors)
    return Sum(ring.decode(total, weight, attempt), weight, tuple(survivors))


def _to_each(sites: Iterable[str], message: Message) -> dict[str, Payload]:
    return dict.fromkeys(sites, Payload(message.SerializeToString()))


def _one_each(shares: dict[str, bytes], sites: Iterable[str], size: int) -> dict[str, bytes]:
    if shares.keys() != set(sites) or any(len(share) != size for share in shares.values()):
        raise ProtocolError("the shares are not one of the right size for each site")
    return shares
