"""The round engine: sample a cohort, get the sum of its answers, take a step, commit."""

import logging
import secrets
import time
from collections.abc import Callable, Container
from dataclasses import replace
from itertools import count

from tabir_core.aggregation.hook import AttemptError, Sum
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.network.identity import Identity
from tabir_core.seeds import derive_seed
from tabir_core.summary import PrivacySummary, StopReason, Summary
from tabir_core.task import CoordinatorTask
from tabir_core.tensors import Tensors, first_non_finite
from tabir_server import early_stopping
from tabir_server.captures import Capture
from tabir_server.checkpoints import Progress, RoundRecord
from tabir_server.conversation import CohortConversation
from tabir_server.delivery import deliver
from tabir_server.roster import Roster
from tabir_server.run_folder import RunFolder
from tabir_server.site_scores import SiteScorer
from tabir_server.transport import REMINDER_SECONDS, Transport, some_of

log = logging.getLogger(__name__)


class _Stop(Exception):
    def __init__(self, reason: StopReason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


class Coordinator:
    def __init__(
        self,
        agreement: Agreement,
        task: CoordinatorTask,
        folder: RunFolder,
        identity: Identity,
        capture: Container[int] = (),
    ) -> None:
        """`capture` holds the rounds of which to keep what the coordinator saw."""
        self._agreement, self.settings = agreement, agreement.settings
        self._task, self.folder, self._identity, self._capture = task, folder, identity, capture
        if resumed := folder.resume(agreement.terms):
            self.progress, self._state, standings = resumed
        else:
            self._state, standings, sites = task.initial_state(), {}, self.settings.federation.sites
            start = Progress(run=secrets.token_hex(16), terms=dict(agreement.terms), attending=sites)
            self.progress = folder.commit(start, self._state)
        self.roster, self._resumed_after = Roster(agreement, standings), self.progress.round
        # For onlookers: until when the engine waits for absent sites, if that is what it is doing.
        self.waiting_until: float | None = None
        self.failed_attempts = 0

    def run(self, transport: Transport, on_round: Callable[[RoundRecord], None] = lambda record: None) -> Summary:
        """Goes on from the last commit until the run ends, and publishes its result."""
        try:
            if not self.ending():
                self._gather(transport)
            self._committed_at = time.monotonic()
            while not (reason := self.ending()):
                on_round(self._round(transport, self.progress.round + 1))
        except _Stop as stop:
            log.warning("The run stops after round %d: %s", self.progress.round, stop)
            reason = stop.reason
        except KeyboardInterrupt:
            self._publish("interrupted")
            raise
        summary, result = self._publish(reason)
        scorer = SiteScorer(self._agreement, self._task, self.roster, self._identity, self.folder.path)
        if summary.is_final and (
            scores := scorer.scores(transport, summary.run, summary.model_round, Broadcast(result))
        ):
            (summary := summary.with_site_scores(scores)).write(self.folder.path)
        if transport.delivers_result:
            deliver(summary, result, transport, self.folder.checkpoints, self.settings.federation.round_timeout)
        return summary

    def absent(self, transport: Transport) -> list[str]:
        """The sites that are away, and then those that have yet to join, as a number."""
        known = self.roster.standings()
        absent = [site for site in known if not transport.is_present(site)]
        if unknown := self.settings.federation.sites - len(known):
            absent.append(f"{unknown} more site{'s' * (unknown > 1)} to join")
        return absent

    def ending(self) -> StopReason | None:
        """Why no round is left, if none is."""
        training = self.settings.training
        if self.progress.round >= self.settings.rounds:
            return "completed"
        return "early_stopping" if training.early_stopping and self.progress.worse >= training.early_stopping else None

    def _gather(self, transport: Transport) -> None:
        reminder = transport.now()
        self.waiting_until = deadline = reminder + self.settings.federation.round_timeout
        while len(transport.present()) < self.progress.attending and transport.now() < deadline:
            if transport.now() >= reminder:
                log.info("Waiting for %s.", some_of(self.absent(transport)))
                reminder += REMINDER_SECONDS
            transport.wait(min(reminder, deadline) - transport.now())
        self.waiting_until = None

    def _round(self, transport: Transport, number: int) -> RoundRecord:
        total, conversation, attempts = self._sum(transport, number)
        state, sites = self._task.step(self._state, total, number, self.roster.total_weight), list(total.sites)
        del total
        if name := first_non_finite(state):
            raise _Stop("diverged", f"{name} is no longer finite. Lower the learning rates.")
        training = self.settings.training
        is_scored = number % training.eval_every == 0 or number == self.settings.rounds
        metrics = self._task.evaluate(state) if is_scored else {}
        now = time.monotonic()
        record = RoundRecord(
            round=number,
            seconds=now - self._committed_at,
            sites=sites,
            metrics=metrics,
            epsilon=self.roster.largest_epsilon if self.settings.private else None,
            attempts=attempts,
            epsilon_by_site={site: self.roster[site].epsilon for site in sites if self.settings.private},
            bytes_sent=conversation.sent,
            bytes_received=conversation.received,
        )
        for site in sites:
            self.roster.note_counted(site, conversation.receipts[site])
        progress = self.progress.model_copy(update={"last": record, "attending": len(transport.present())})
        progress.standings = progress.standings | self.roster.take_changes()
        if training.early_stopping and is_scored:
            progress.best, progress.worse = early_stopping.rank(record, self.progress, training)
        self.progress, self._state, self._committed_at = self.folder.commit(progress, state), state, now
        return record

    def _sum(self, transport: Transport, number: int) -> tuple[Sum, CohortConversation, int]:
        """Tries the round until an attempt yields a sum. Returns it, its conversation, and the attempts made."""
        settings, roster, unfit, broadcast, deadline = self.settings, self.roster, set[str](), None, None
        run, keep_singles = self.progress.run, self._task.needs_single_updates or number in self._capture
        for tried in count():
            cohort = self._cohort(
                transport, derive_seed(settings.training.seed, "cohort", number, tried), unfit, deadline
            )
            # Made once, so that a site can answer a retry with the update that it has already paid for.
            broadcast = broadcast or Broadcast(self._task.broadcast(self._state, roster.total_weight))
            sites = CohortConversation(
                transport, self._agreement, roster, run, number, cohort, broadcast, keep_singles=keep_singles
            )
            try:
                total = sites.sum(self._identity)
                if number in self._capture:
                    total = self._captured(number, broadcast, total)
                return total, sites, tried + 1
            except AttemptError as error:
                log.warning("Round %d, attempt %d failed: %s.", number, tried + 1, error)
            self.failed_attempts += 1
            unfit |= sites.unfit
            deadline = deadline or transport.now() + settings.federation.patience
            if tried:
                transport.wait(min(0.25 * 2 ** min(tried, 10), REMINDER_SECONDS, max(0, deadline - transport.now())))
        raise AssertionError("count() has no end")

    def _captured(self, number: int, broadcast: Broadcast, total: Sum) -> Sum:
        """Returns the sum as the task would have had it anyway."""
        weights = {site: self.roster[site].weight for site in total.sites}
        singles = {site: single for site, (_, single) in total.singles.items()}
        self.folder.captures.save(Capture(number, broadcast, total.mean, weights, singles))
        return total if self._task.needs_single_updates else replace(total, singles={})

    def _cohort(self, transport: Transport, seed: int, unfit: set[str], deadline: float | None) -> list[str]:
        """Waits until a quorum of sites could contribute, or stops the run if that cannot happen."""
        federation, quorum, withdrawn = self.settings.federation, self.settings.quorum, self.roster.withdrawn
        deadline = deadline or transport.now() + federation.patience

        def is_available(site: str) -> bool:
            return transport.is_present(site) and site not in withdrawn and site not in unfit

        while True:
            if federation.sites - len(withdrawn) < quorum:
                raise _Stop("budget", f"the privacy cap is reached at {len(withdrawn)} of the sites.")
            if federation.sites - len(withdrawn) - len(unfit - withdrawn) < quorum:
                cause = "the sites' updates cannot be summed. Lower the learning rate, or scale the data."
                raise _Stop("diverged", cause)
            if (left := deadline - transport.now()) <= 0:
                absent = some_of(self.absent(transport)) or "usable answers"
                raise _Stop("quorum", f"no quorum of {quorum} for {federation.patience:g} s, waiting for {absent}.")
            if len(cohort := self.roster.draw(self.settings.cohort, seed, is_available)) >= quorum:
                self.waiting_until = None
                return cohort
            log.warning("Below the quorum of %d. Waiting for %s.", quorum, some_of(self.absent(transport)))
            self.waiting_until = deadline
            transport.wait(min(REMINDER_SECONDS, left))

    def _publish(self, reason: StopReason) -> tuple[Summary, Tensors]:
        settings, standings = self.settings, self.roster.standings()
        best = self.progress.best if settings.training.early_stopping else None
        chosen, state = (best, self.folder.checkpoints.best(best)) if best else (self.progress.last, self._state)
        metrics = chosen.metrics if chosen else {}
        # Scores from before a restart may be of another test set.
        if not (chosen and metrics and chosen.round > self._resumed_after):
            metrics = self._task.evaluate(state) or metrics
        source = self._task.metrics_source + ", which also chose the round" * bool(best)
        summary = Summary(
            run=self.progress.run,
            job_digest=self._agreement.digest,
            rounds_completed=self.progress.round,
            model_round=chosen.round if chosen else 0,
            stop_reason=reason,
            metrics=metrics,
            metric_sources=dict.fromkeys(metrics, source),
            privacy=PrivacySummary(
                mode=settings.privacy.mode,
                epsilon=self.roster.largest_epsilon if settings.private else None,
                delta=settings.privacy.delta if settings.private else None,
                epsilon_by_site={site: own.epsilon for site, own in standings.items() if own.epsilon},
            ),
            aggregation=settings.aggregation.method,
            sites={site: own.weight for site, own in standings.items()},
        )
        result = self._task.result(state)
        self._task.save(result, self.folder.path)
        summary.write(self.folder.path)
        return summary, result
