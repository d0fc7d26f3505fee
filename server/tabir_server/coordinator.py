"""The round engine: sample a cohort, get the sum of its answers, take a step, commit."""

import logging
import random
import secrets
import time
from collections.abc import Callable
from itertools import count

from tabir_core.aggregation.hook import AttemptError, Sum
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.network.identity import Identity
from tabir_core.network.message import Message
from tabir_core.seeds import derive_seed
from tabir_core.summary import PrivacySummary, StopReason, Summary
from tabir_core.task import CoordinatorTask
from tabir_core.tensors import first_non_finite
from tabir_protos import federation_pb2 as wire
from tabir_server.conversation import CohortConversation
from tabir_server.roster import Roster
from tabir_server.run_folder import Progress, RoundRecord, RunFolder
from tabir_server.transport import Exchange, Transport

log = logging.getLogger(__name__)

REMINDER_SECONDS = 30.0
# How long a finished run waits for absent sites to collect the model.
FAREWELL_SECONDS = 30.0


class _Stop(Exception):
    def __init__(self, reason: StopReason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


class Coordinator:
    def __init__(self, agreement: Agreement, task: CoordinatorTask, folder: RunFolder, identity: Identity) -> None:
        self._agreement, self._settings = agreement, agreement.settings
        self._task, self._folder, self._identity = task, folder, identity
        if resumed := folder.resume(agreement.terms):
            self.progress, self._state = resumed
        else:
            sites = self._settings.federation.sites
            self.progress = Progress(run=secrets.token_hex(16), terms=dict(agreement.terms), attending=sites)
            self._state = task.initial_state()
            folder.commit(self.progress, self._state)
        self.roster = Roster(agreement, self.progress.weights)
        self._epsilons = dict(self.progress.epsilons)

    def run(self, transport: Transport, on_round: Callable[[RoundRecord], None] = lambda record: None) -> Summary:
        """Goes on from the last commit until the run ends, and gives its result to the folder and the sites."""
        reason: StopReason = "completed"
        try:
            if self.progress.round < self._settings.training.rounds:
                self._gather(transport)
            self._committed_at = time.monotonic()
            while self.progress.round < self._settings.training.rounds:
                on_round(self._round(transport, self.progress.round + 1))
        except _Stop as stop:
            log.warning("The run stops after round %d: %s", self.progress.round, stop)
            reason = stop.reason
        except KeyboardInterrupt:
            self._publish("interrupted")
            raise
        summary = self._publish(reason)
        self._deliver(transport, summary)
        return summary

    def _gather(self, transport: Transport) -> None:
        deadline = transport.now() + self._settings.federation.round_timeout
        reminder = transport.now()
        while len(transport.present()) < self.progress.attending and transport.now() < deadline:
            if transport.now() >= reminder:
                log.info("Waiting for %s.", self._absent(transport))
                reminder += REMINDER_SECONDS
            transport.wait(min(reminder, deadline) - transport.now())

    def _round(self, transport: Transport, number: int) -> RoundRecord:
        total, receipts, attempts = self._sum(transport, number)
        state = self._task.step(self._state, total, number, sum(self.roster.weights.copy().values()))
        if name := first_non_finite(state):
            raise _Stop("diverged", f"{name} is no longer finite. Lower the learning rates.")
        training = self._settings.training
        metrics = self._task.evaluate(state) if number % training.eval_every == 0 or number == training.rounds else {}
        now = time.monotonic()
        record = RoundRecord(
            round=number,
            seconds=now - self._committed_at,
            sites=list(total.sites),
            metrics=metrics,
            epsilon=self._largest_epsilon(),
            attempts=attempts,
        )
        changes = {
            "last": record,
            "weights": self.roster.weights.copy(),
            "last_counted": self.progress.last_counted | {site: receipts[site] for site in total.sites},
            "epsilons": self._epsilons.copy(),
            "attending": len(transport.present()),
        }
        progress = self.progress.model_copy(update=changes)
        self._folder.commit(progress, state)
        self.progress, self._state, self._committed_at = progress, state, now
        return record

    def _sum(self, transport: Transport, number: int) -> tuple[Sum, dict[str, str], int]:
        """Tries the round until an attempt yields a sum. Returns it, its sites' receipts, and the attempts made."""
        settings, unfit, broadcast, deadline = self._settings, set[str](), None, None
        for tried in count():
            available = self._available(transport, unfit, deadline)
            weights = self.roster.weights.copy()
            # Made once, so that a site can answer a retry with the update that it has already paid for.
            broadcast = broadcast or Broadcast(self._task.broadcast(self._state, sum(weights.values())))
            sampler = random.Random(derive_seed(settings.training.seed, "cohort", number, tried))
            cohort = sorted(sampler.sample(available, min(settings.cohort, len(available))))
            opening = wire.Open(
                run=self.progress.run,
                round=number,
                attempt=secrets.token_hex(8),
                cohort=cohort,
                cohort_weight=sum(weights[site] for site in cohort),
            )
            sites = CohortConversation(
                transport,
                settings,
                opening,
                broadcast,
                weights,
                self.progress.last_counted,
                self._task.needs_single_updates,
            )
            try:
                attempt = self._agreement.attempt(opening, broadcast, self._identity)
                return self._agreement.aggregation.recover(attempt, sites), sites.receipts, tried + 1
            except AttemptError as error:
                log.warning("Round %d, attempt %d failed: %s.", number, tried + 1, error)
            finally:
                self._epsilons |= sites.epsilons
                self.roster.withdrawn |= {s for s, why in sites.declined.items() if why == wire.DECLINE_BUDGET}
                unfit |= {site for site, why in sites.declined.items() if why == wire.DECLINE_UNFIT}
            deadline = deadline or transport.now() + settings.federation.patience
            if tried:
                transport.wait(min(0.25 * 2 ** min(tried, 10), REMINDER_SECONDS, max(0, deadline - transport.now())))
        raise AssertionError("count() has no end")

    def _available(self, transport: Transport, unfit: set[str], deadline: float | None) -> list[str]:
        """Waits until a quorum of sites could contribute, or stops the run if that cannot happen."""
        federation, quorum, withdrawn = self._settings.federation, self._settings.quorum, self.roster.withdrawn
        deadline = deadline or transport.now() + federation.patience
        while True:
            if federation.sites - len(withdrawn) < quorum:
                raise _Stop("budget", f"the privacy cap is reached at {len(withdrawn)} of the sites.")
            if federation.sites - len(withdrawn | unfit) < quorum:
                raise _Stop(
                    "diverged", "the sites' updates cannot be summed. Lower the learning rate, or scale the data."
                )
            available = sorted(set(transport.present()) - withdrawn - unfit)
            if (left := deadline - transport.now()) <= 0:
                absent = self._absent(transport) or "usable answers"
                raise _Stop("quorum", f"no quorum of {quorum} for {federation.patience:g} s, waiting for {absent}.")
            if len(available) >= quorum:
                return available
            log.warning("Below the quorum of %d. Waiting for %s.", quorum, self._absent(transport))
            transport.wait(min(REMINDER_SECONDS, left))

    def _absent(self, transport: Transport) -> str:
        known = self.roster.weights.copy()
        absent = sorted(known.keys() - set(transport.present()))
        if unknown := self._settings.federation.sites - len(known):
            absent.append(f"{unknown} more site{'s' * (unknown > 1)} to join")
        return ", ".join(absent)

    def _largest_epsilon(self) -> float | None:
        return max(self._epsilons.values(), default=0.0) if self._settings.private else None

    def _publish(self, reason: StopReason) -> Summary:
        settings, last = self._settings, self.progress.last
        metrics = (last and last.metrics) or self._task.evaluate(self._state)
        summary = Summary(
            run=self.progress.run,
            job_digest=self._agreement.digest,
            rounds_completed=self.progress.round,
            stop_reason=reason,
            metrics=metrics,
            metric_sources=dict.fromkeys(metrics, self._task.metrics_source),
            privacy=PrivacySummary(
                mode=settings.privacy.mode,
                epsilon=self._largest_epsilon(),
                delta=settings.privacy.delta if settings.private else None,
                epsilon_by_site=dict(sorted(self._epsilons.items())) if settings.private else {},
            ),
            aggregation=settings.aggregation.method,
            sites=dict(sorted(self.roster.weights.copy().items())),
        )
        self._folder.publish(self._task.export(self._task.result(self._state)), summary)
        return summary

    def _deliver(self, transport: Transport, summary: Summary) -> None:
        ending = f"{summary.stop_reason} after {summary.rounds_completed}"
        delivered = self._folder.delivered(ending) if summary.stop_reason == "completed" else set()
        finish = wire.Envelope(finish=wire.Finish(summary_json=summary.model_dump_json()))
        message, timeout = Message(finish, self._task.result(self._state)), self._settings.federation.round_timeout
        deadline = transport.now() + (0 if summary.failed else min(FAREWELL_SECONDS, timeout))

        def confirm(site: str, answer: Message) -> None:
            if not answer.envelope.reply.declined:
                delivered.add(site)

        while True:
            if waiting := set(transport.present()) - delivered:
                transport.carry(Exchange(dict.fromkeys(waiting, message), confirm, {}), timeout)
                self._folder.note_delivered(ending, delivered)
            lacking = sorted(self.roster.weights.copy().keys() - delivered)
            if not lacking or transport.now() >= deadline:
                break
            transport.wait(min(1.0, deadline - transport.now()))
        if lacking and not summary.failed:
            log.warning("The final model has not reached %s. Run this command again to offer it.", ", ".join(lacking))
