"""Makes a task's contributions from one set of records, and charges their ledger before it hands any over."""

from tabir_client.spender import Spender
from tabir_client.updates import LostStateError, Update, Updates, receipt_for
from tabir_core.agreement import Broadcast
from tabir_core.errors import RunError
from tabir_core.privacy.gate import Gate
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, layout_of
from tabir_protos import federation_pb2 as wire


class Contributor(Spender[SiteTask]):
    def contribution(self, opening: wire.Open, broadcast: Broadcast) -> tuple[str, Tensors]:
        """A receipt and what it stands for, already charged."""
        if self._agreement.settings.shares_noise:
            # Always afresh: one value in two sums could be isolated, with only this site's share of the noise on it.
            if opening.last_counted and not self._ledger.has(opening.last_counted):
                raise LostStateError(self._folder)
            update = self._compute(opening, broadcast, None)
            receipt = update.release
        elif self._private or self._task.keeps_state:
            receipt, update = self._stored_update(opening, broadcast)
        else:
            receipt, update = "", self._compute(opening, broadcast, None)
        self._charge(update.release, update.steps)
        return receipt, update.contribution

    def _stored_update(self, opening: wire.Open, broadcast: Broadcast) -> tuple[str, Update]:
        """A retry gets the same one for nothing. It is stored before it is charged, so a crash wastes no budget."""
        updates = Updates(self._folder, self._ledger.id, self._agreement.digest, opening.run)
        counted = updates.counted(opening.last_counted, opening.round)
        if counted:
            # A coordinator that lies may name an update that was never sent, to learn of its state for nothing.
            self._charge(counted.release, counted.steps)
        receipt = receipt_for(opening.round, broadcast.fingerprint, opening.last_counted)
        # The parent is for a coordinator that must fall back one checkpoint.
        updates.prune(opening.round, receipt, opening.last_counted, counted.parent if counted else "")
        if (update := updates.find(receipt)) is None:
            update = self._compute(opening, broadcast, counted.state if counted else None)
            updates.save(receipt, update)
        return receipt, update

    def _compute(self, opening: wire.Open, broadcast: Broadcast, state: Tensors | None) -> Update:
        def contribute(gate: Gate | None) -> tuple[Tensors, Tensors]:
            contribution, next_state = self._task.contribute(broadcast, state, opening.round, gate)
            if layout_of(contribution) != self._agreement.shapes.contribution:
                raise RunError("The strategy's contribution must have the same names, shapes and types every round.")
            return contribution, next_state

        made, release, steps = self._uncharged(contribute)
        return Update(*made, release, steps, opening.last_counted)
