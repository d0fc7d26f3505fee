"""Makes a task's contributions from one set of records, and charges their ledger before any is handed over."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tabir_client.budget import Budget
from tabir_client.updates import LostStateError, Update, Updates, receipt_for
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.errors import ProtocolError, RunError
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, layout_of
from tabir_protos import federation_pb2 as wire

Made = TypeVar("Made")
# An honest coordinator gives up on about this many updates of a site that is always late.
FEW_UNPAID, ROUNDS_FOR_ANOTHER_UNPAID = 4, 50


def compute_release(budget: Budget, compute: Callable[[NoiseMechanism], Made]) -> tuple[Made, int]:
    """Runs `compute` with a round's noise mechanism. Returns its result, and the steps to charge before it is sent."""
    mechanism = budget.mechanism()
    try:
        return compute(mechanism), mechanism.used.steps
    except Exception:
        if mechanism.used.steps:  # that it failed is news of the noised steps
            budget.charge(secrets.token_hex(16), mechanism.used.steps, budget.records)
        raise


class UpdateProducer:
    """A site has one for its training records, and one for its held-out ones.

    `budget` opens the job's account on first use. A large simulation without DP never needs it, and so keeps nothing on
    disk for most sites.
    """

    def __init__(self, agreement: Agreement, task: SiteTask, folder: Path, budget: Callable[[], Budget]) -> None:
        self._agreement, self._task, self._folder, self._budget = agreement, task, folder, budget
        self._private = agreement.settings.private
        # With shared noise: the last update, by the request that it answers, for as long as none of it has left.
        self._unsent: dict[tuple[str, int, str], Update] = {}
        # The releases that this process has computed and not charged.
        self._unpaid: set[str] = set()

    def update(self, opening: wire.Open, broadcast: Broadcast) -> tuple[str, Update]:
        """The update for this request, and its receipt. Pass it to `charge` before anything of it leaves."""
        if self._agreement.settings.shares_noise:
            update = self._unsent_update(opening, broadcast)
            return update.release, update
        if self._private or self._task.keeps_state:
            return self._stored_update(opening, broadcast)
        return "", self._compute(opening, broadcast, None)

    def charge(self, update: Update) -> None:
        """Charging an update again costs nothing."""
        # A share of noise is never sent twice: one value in two sums could be isolated, with too little noise on it.
        self._unsent = {}
        if not update.steps:
            return
        if self._is_stale(update):
            raise ProtocolError("the request is for an update from before this site's records or public count changed")
        self._budget().charge(update.release, update.steps, update.records)
        self._unpaid.discard(update.release)

    @property
    def may_defer_payment(self) -> bool:
        """False once many updates were made and never paid for.

        How long each took is all that the coordinator saw of them, but it must not get to watch without end.
        """
        return len(self._unpaid) <= FEW_UNPAID + self._agreement.settings.rounds // ROUNDS_FOR_ANOTHER_UNPAID

    def _is_stale(self, update: Update) -> bool:
        """Whether it was never paid for, and was made on other terms than the site's cap has been checked for."""
        if not update.steps:
            return False
        budget = self._budget()
        is_current = update.records == budget.records and update.noise in (None, budget.account.plan.noise_multiplier)
        return not (is_current or budget.has_charged(update.release))

    def _unsent_update(self, opening: wire.Open, broadcast: Broadcast) -> Update:
        """One that was never sent serves for a retry, so that a site that was too slow is then in time."""
        if opening.last_counted and not self._budget().has_charged(opening.last_counted):
            raise LostStateError(self._folder)
        request = opening.run, opening.round, broadcast.hash
        if request not in self._unsent:
            self._unsent = {}  # or two would be held while the next is made
            self._unsent[request] = self._compute(opening, broadcast, None)
        return self._unsent[request]

    def _stored_update(self, opening: wire.Open, broadcast: Broadcast) -> tuple[str, Update]:
        """A retry gets the same one for nothing. It is stored before it is charged, so a crash wastes no budget."""
        updates = Updates(self._folder, self._budget().ledger_id, self._agreement.digest, opening.run)
        counted = updates.counted(opening.last_counted, opening.round)
        if counted:
            # A coordinator that lies may name an update that was never sent, to learn of its state for nothing.
            self.charge(counted)
        receipt = receipt_for(opening.round, broadcast.hash, opening.last_counted)
        # The parent is for a coordinator that must fall back one checkpoint.
        updates.prune(opening.round, receipt, opening.last_counted, counted.parent if counted else "")
        if (update := updates.find(receipt)) is None or self._is_stale(update):
            update = self._compute(opening, broadcast, counted.state if counted else None)
            updates.save(receipt, update)
        return receipt, update

    def _compute(self, opening: wire.Open, broadcast: Broadcast, state: Tensors | None) -> Update:
        def contribute(mechanism: NoiseMechanism | None) -> tuple[Tensors, Tensors]:
            contribution, next_state = self._task.contribute(broadcast, state, opening.round, mechanism)
            if layout_of(contribution) != self._agreement.shapes.contribution:
                raise RunError("The strategy's contribution must have the same names, shapes and types every round.")
            return contribution, next_state

        release = secrets.token_hex(16)
        if not self._private:
            return Update(*contribute(None), release, 0, opening.last_counted)
        budget = self._budget()
        made, steps = compute_release(budget, contribute)
        self._unpaid.add(release)
        return Update(*made, release, steps, opening.last_counted, budget.records, budget.account.plan.noise_multiplier)
