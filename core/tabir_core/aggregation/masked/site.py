"""A site's half of masking. It believes nothing that the coordinator relays until it has checked it.

The protocol is one generator, which runs forward only. So a site signs one survivor list and opens one set of shares,
and its keys, which are never stored, end with the attempt.
"""

import os
from collections.abc import Collection, Generator

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tabir_core.aggregation.codec import check_range
from tabir_core.aggregation.hook import Attempt, Payload
from tabir_core.aggregation.masked import keys, ring, shamir
from tabir_core.errors import ProtocolError
from tabir_core.network.message import parse
from tabir_core.tensors import Tensors
from tabir_protos.masking_pb2 import Advert, Adverts, OpenShares, SealedShares, Signatures, Survivors


def protect(attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
    identity, me, binding = attempt.identity, attempt.identity.name, attempt.binding()
    check_range(contribution, attempt.layout, "masked")

    def require_quorum(sites: Collection[str], what: str) -> None:
        if len(sites) < attempt.quorum:
            raise ProtocolError(f"{what} number {len(sites)}, below the quorum of {attempt.quorum}")

    # 1. Advertise fresh keys.
    channel_key, mask_key, seed = X25519PrivateKey.generate(), X25519PrivateKey.generate(), os.urandom(32)
    advert = Advert(
        certificates=identity.chain_der,
        channel_key=channel_key.public_key().public_bytes_raw(),
        mask_key=mask_key.public_key().public_bytes_raw(),
    )
    advert.signature = identity.sign(keys.advert_statement(binding, me, advert))
    request = yield Payload(advert.SerializeToString())

    # 2. Share the seed and the mask key among the sites that were shown the same round.
    adverts = dict(parse(Adverts, request.body).by_site)
    if adverts.get(me) != advert:
        raise ProtocolError("this site's own keys were left out or altered")
    require_quorum(adverts, "the sites with keys")
    peers = {site: keys.check_advert(attempt, binding, site, theirs) for site, theirs in adverts.items()}
    session, points = keys.session_of(binding, adverts), keys.points(adverts)
    seed_shares = shamir.split(seed, attempt.quorum, points.values())
    key_shares = shamir.split(mask_key.private_bytes_raw(), attempt.quorum, points.values())
    shares = {site: seed_shares[x] + key_shares[x] for site, x in points.items()}
    channels = {site: keys.agree(channel_key, adverts[site].channel_key) for site in adverts if site != me}
    sealed = {site: keys.seal(channel, session, me, site, shares[site]) for site, channel in channels.items()}
    request = yield Payload(SealedShares(by_site=sealed).SerializeToString())

    # 3. Mask, with each site whose shares arrived.
    held = {me: shares[me]}
    for site, box in parse(SealedShares, request.body).by_site.items():
        if site not in channels:
            raise ProtocolError(f"shares came from {site!r:.80}, which advertised no keys")
        held[site] = keys.unseal(channels[site], session, site, me, box)
    require_quorum(held, "the sites to mask with")
    pair_masks = [keys.pair_mask(mask_key, session, me, site, adverts[site]) for site in held if site != me]
    words = ring.encode(contribution, weight, attempt)
    ring.apply_masks(words, [(keys.self_mask(seed, session, me), 1), *pair_masks])
    masked = [Payload(tensors=ring.pieces(words))]
    del words, contribution  # a simulation holds a whole cohort of these generators
    request = yield masked.pop()

    # 4. Sign the list of sites in the sum.
    survivors = set(parse(Survivors, request.body).sites)
    if me not in survivors or not survivors <= held.keys():
        raise ProtocolError("the survivors lack this site, or include one that it did not mask with")
    require_quorum(survivors, "the survivors")
    statement = keys.survivors_statement(session, survivors)
    request = yield Payload(identity.sign(statement))

    # 5. Once a quorum has signed the same list, no other list can reach one. Open one share for each site.
    signatures = parse(Signatures, request.body).by_site
    signers = [site for site in survivors if site in signatures and peers[site].signed(statement, signatures[site])]
    require_quorum(signers, "the signatures of this survivor list")
    size = shamir.SHARE_BYTES
    opened = {site: both[:size] if site in survivors else both[size:] for site, both in held.items()}
    yield Payload(OpenShares(by_site=opened).SerializeToString())
