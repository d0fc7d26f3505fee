"""One job's privacy budget at one site: how much noise, how many steps, and what is left."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from tabir_client.ledger import Account, Cap, Ledger, Spending
from tabir_core.errors import BudgetError, InputError
from tabir_core.job.settings import MOST_PRIVATE_ROWS, Settings
from tabir_core.privacy import accounting
from tabir_core.privacy.accounting import Event
from tabir_core.privacy.gate import Gate
from tabir_core.task import Releasing

log = logging.getLogger(__name__)

# With DP off, a job is one release without noise, which no epsilon bounds.
UNPROTECTED = Event(noise_multiplier=0.0, sample_rate=1.0, steps=1)


class Budget:
    def __init__(
        self,
        ledger: Ledger,
        digest: str,
        settings: Settings,
        task: Releasing,
        public_rows: int | None,
        elsewhere: Sequence[Spending] = (),
        cap: Cap | None = None,
    ) -> None:
        """`elsewhere` is what another ledger has spent, perhaps on these records, and `cap` may be that ledger's."""
        self._ledger = ledger
        self._private, self._sharers = settings.private, settings.noise_sharers
        history = ledger.spending()
        own = next((spending for spending in history if spending.account.digest == digest), None)
        if own is None:
            own = Spending(self._plan(digest, settings, task, public_rows), steps=0)
            ledger.open_account(own.account)
            history.append(own)
        self._account, self._steps = own.account, own.steps
        self.weight = self._account.public_rows
        if self._private:
            self._check_rows(task.rows, public_rows)
        self._steps_a_round = task.releases(self.weight)[1]

        # Worked out once. From here on, a round only compares step counts.
        self._cap = cap or ledger.cap([spending.account for spending in history])
        others = [spending.event for spending in (*history, *elsewhere) if spending is not own]
        self._allowed = self._account.plan.steps
        if others or self._cap.epsilon < self._account.epsilon:
            self._allowed = accounting.affordable_steps(others, self._account.plan, self._cap.epsilon, self._cap.delta)

    def join(self) -> None:
        """Without DP the job is charged now, since even joining gives the exact row count away."""
        if not self._private:
            if not self._allowed:
                raise InputError(
                    f"This job runs without DP, but the site's ledger is capped at epsilon {self._cap.epsilon:g}. "
                    "To give up that guarantee for good, pass --max-epsilon inf."
                )
            self.charge(self._account.digest, UNPROTECTED.steps)

    @property
    def spent(self) -> float:
        """This job's epsilon so far."""
        return accounting.spent_so_far(self._account.plan, self._steps, self._account.delta)

    @property
    def rounds_left(self) -> int:
        return (self._allowed - self._steps) // self._steps_a_round

    def gate(self) -> Gate:
        """For one round's releases."""
        self._require(self._steps_a_round)
        return Gate(replace(self._account.plan, steps=self._steps_a_round), self.weight, self._sharers)

    def charge(self, release: str, steps: int) -> None:
        """Call before anything that came of these steps leaves the site. Charging a release again costs nothing."""
        if not self._ledger.has(release):
            self._require(steps)
            self._ledger.charge(self._account.digest, release, steps)
            self._steps += steps

    def _require(self, steps: int) -> None:
        if self._steps + steps > self._account.plan.steps:
            raise BudgetError(f"this job has spent its epsilon of {self._account.epsilon:g} on these records.")
        if self._steps + steps > self._allowed:
            raise BudgetError(
                f"another round would take this site's total over all jobs past its cap of epsilon "
                f"{self._cap.epsilon:g}. To allow it, raise --max-epsilon."
            )

    def _plan(self, digest: str, settings: Settings, task: Releasing, public_rows: int | None) -> Account:
        privacy = settings.privacy
        if not settings.private:
            return Account(digest, privacy.mode, math.inf, 0.0, task.rows, None, UNPROTECTED)
        check_delta(privacy.delta, max(task.rows, public_rows or 0))
        rows = self._ledger.public_rows(
            rounded_count(task.rows), public_rows, "person" if privacy.person_column else "row"
        )
        plan = accounting.plan_for(settings, *task.releases(rows))
        if accounting.compose([plan], privacy.delta).accountant == "rdp":
            log.info("These settings are beyond the PRV accountant, so the looser RDP bound sets the noise.")
        trust = f"at most {privacy.colluders} of the sites in any sum over {settings.quorum} side with the coordinator"
        assumption = trust if settings.shares_noise else None
        return Account(digest, privacy.mode, privacy.epsilon, privacy.delta, rows, assumption, plan)

    def _check_rows(self, rows: int, public_rows: int | None) -> None:
        check_delta(self._account.delta, rows)
        if public_rows not in (None, self.weight):
            raise InputError(
                f"This job began with {self.weight} public rows here, and must keep them. Drop --public-rows."
            )
        if not 0.5 <= rows / self.weight <= 2:
            log.warning(
                "The data has %d rows but its public count is %d, which sets the batch size and the site's weight. "
                "Give the next job a closer --public-rows.",
                rows,
                self.weight,
            )


def rounded_count(rows: int) -> int:
    """The row count that is public by default."""
    return int(float(f"{rows:.2g}"))


def check_delta(delta: float, rows: int) -> None:
    if rows > MOST_PRIVATE_ROWS:
        raise InputError(f"A private site may have at most {MOST_PRIVATE_ROWS} rows, not {rows}. Divide it in two.")
    if delta >= 1 / rows:
        raise InputError(
            f"privacy.delta = {delta:g} is too large for {rows} rows: it would allow whole records to be published. "
            f"Set it below {1 / rows:.1e}."
        )
