"""Makes a task's contributions from one set of records, and charges their ledger before it hands any over."""

import logging
import secrets
from functools import cached_property
from pathlib import Path

from tabir_client.budget import Budget
from tabir_client.ledger import FILE, HELD_OUT, Ledger
from tabir_client.sides import Sides
from tabir_client.updates import LostStateError, Update, Updates, receipt_for
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.errors import RunError
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, layout_of
from tabir_protos import federation_pb2 as wire

log = logging.getLogger(__name__)


class Contributor:
    """A site has one for its training records and one for its held-out ones, each with a ledger.

    No record is in both at once, but one may move. So each counts the other's spending, except that of this job while
    `sides` shows that none has.
    """

    def __init__(
        self,
        agreement: Agreement,
        task: SiteTask,
        state: Path,
        max_epsilon: float | None,
        public_rows: int | None = None,
        *,
        held_out: bool = False,
        sides: Sides | None = None,
    ) -> None:
        both = [(agreement, state), (agreement.for_scoring, state / HELD_OUT)]
        (self._agreement, self._folder), self._other = both[held_out], both[not held_out]
        self._task, self._held_out, self._sides = task, held_out, sides
        self._max_epsilon, self._public_rows = max_epsilon, public_rows
        self._private = agreement.settings.private

    # Opened on first use. A large simulation without DP sends no hello, and so keeps nothing on disk for most sites.
    @cached_property
    def _ledger(self) -> Ledger:
        ledger = Ledger(self._folder)
        if self._max_epsilon is not None:
            ledger.set_max_epsilon(self._max_epsilon)
        return ledger

    @cached_property
    def _budget(self) -> Budget:
        (twin, folder), settings = self._other, self._agreement.settings
        other = Ledger(folder, create=False) if (folder / FILE).exists() else None
        spent, cap = other.spending() if other else [], None
        if self._held_out and other and spent:  # the site has one cap, which its first job set
            cap = other.cap([spending.account for spending in spent])
        if other and self._sides and not all(map(self._sides.agrees_with, other.sides(twin.digest))):
            log.warning(
                "Both --data and --test have changed since this job read them, so records may have changed sides. "
                "Its training and its scoring now count together against the site's cap."
            )
        else:
            spent = [spending for spending in spent if spending.account.digest != twin.digest]
        return Budget(self._ledger, self._agreement.digest, settings, self._task, self._public_rows, spent, cap)

    def join(self) -> str:
        """Opens the job's account, and returns the ledger's id."""
        self._budget.join()
        return self._ledger.id

    @property
    def weight(self) -> int:
        return self._budget.weight if self._private else self._task.rows

    @property
    def spent(self) -> float:
        """Zero with DP off, where there is no epsilon to report."""
        return self._budget.spent if self._private else 0.0

    def affords(self, rounds: int) -> bool:
        return not self._private or self._budget.rounds_left >= rounds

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
        gate, release = self._budget.gate() if self._private else None, secrets.token_hex(16)
        if self._sides:
            self._ledger.note_sides(self._agreement.digest, self._sides)
        try:
            contribution, state = self._task.contribute(broadcast, state, opening.round, gate)
            if layout_of(contribution) != self._agreement.shapes.contribution:
                raise RunError("The strategy's contribution must have the same names, shapes and types every round.")
        except Exception:
            self._charge(release, gate.used.steps if gate else 0)  # that it failed is news of the noised steps
            raise
        return Update(contribution, state, release, gate.used.steps if gate else 0, opening.last_counted)

    def _charge(self, release: str, steps: int) -> None:
        if steps:
            self._budget.charge(release, steps)
