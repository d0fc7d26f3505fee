"""Homomorphic aggregation: sites encrypt under a key that they share, the coordinator adds, and one site decrypts.

It assumes a coordinator that follows the protocol, and no site on its side.
"""

from collections.abc import Generator

from tabir_core.aggregation.ckks import ciphertexts, coordinator, seal, site, slots
from tabir_core.aggregation.hook import Aggregation, Attempt, Conversation, Payload, Sum
from tabir_core.tensors import Layout, Tensors


class Ckks(Aggregation):
    least_quorum = 2
    needs_shared_key = True

    def check_site(self) -> None:
        seal.library()

    def describe(self, layout: Layout) -> str:
        return (
            f"Encrypted, a contribution is {self.largest_request(layout) / 1e6:,.1f} MB. It stays hidden only if the "
            "coordinator follows the protocol and no site sides with it, whatever privacy.colluders says."
        )

    def protect(self, attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
        return site.protect(attempt, contribution, weight)

    def recover(self, attempt: Attempt, sites: Conversation) -> Sum:
        return coordinator.recover(attempt, sites)

    def largest_request(self, layout: Layout) -> int:
        return slots.row_count(layout) * ciphertexts.BYTES
