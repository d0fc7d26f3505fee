"""Double masking with Shamir shares (Bonawitz et al., 2017), in the variant for a coordinator that lies."""

from collections.abc import Generator

from tabir_core.aggregation.hook import Aggregation, Attempt, Conversation, Payload, Sum
from tabir_core.aggregation.masked import coordinator, site
from tabir_core.tensors import Tensors

# Counted from 0. The phases before it carry only keys and shares, which tell nothing of a contribution.
CONTRIBUTION_PHASE = 2


class Masked(Aggregation):
    def protect(self, attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
        return site.protect(attempt, contribution, weight)

    def recover(self, attempt: Attempt, sites: Conversation) -> Sum:
        return coordinator.recover(attempt, sites)
