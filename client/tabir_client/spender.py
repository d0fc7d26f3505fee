"""Spends the privacy of one set of records: hands out a gate, and charges their ledger for what went through it."""

import logging
import secrets
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from tabir_client.budget import Budget
from tabir_client.ledger import FILE, HELD_OUT, Ledger
from tabir_client.sides import Sides
from tabir_core.agreement import Agreement
from tabir_core.privacy.gate import Gate
from tabir_core.task import Releasing

log = logging.getLogger(__name__)

Task = TypeVar("Task", bound=Releasing)
Made = TypeVar("Made")


class Spender(Generic[Task]):
    """A site has one for its training records and one for its held-out ones, each with a ledger.

    No record is in both at once, but one may move. So each counts the other's spending, except that of this job while
    `sides` shows that none has.
    """

    def __init__(
        self,
        agreement: Agreement,
        task: Task,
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

    def spend(self, work: Callable[[Gate | None], Made]) -> Made:
        """What `work` makes of one round's releases, already charged."""
        made, release, steps = self._uncharged(work)
        self._charge(release, steps)
        return made

    def _uncharged(self, work: Callable[[Gate | None], Made]) -> tuple[Made, str, int]:
        """With a name for the release and its steps, which must be charged before anything of it leaves."""
        gate, release = self._budget.gate() if self._private else None, secrets.token_hex(16)
        if self._sides:
            self._ledger.note_sides(self._agreement.digest, self._sides)
        try:
            return work(gate), release, gate.used.steps if gate else 0
        except Exception:
            self._charge(release, gate.used.steps if gate else 0)  # that it failed is news of the noised steps
            raise

    def _charge(self, release: str, steps: int) -> None:
        if steps:
            self._budget.charge(release, steps)
