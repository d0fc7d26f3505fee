"""A site: it answers the coordinator's requests, and lets nothing out that its ledger has not been charged for."""

import logging
import secrets
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from tabir_client.budget import Budget
from tabir_client.ledger import Ledger
from tabir_client.updates import LostStateError, Update, Updates, receipt_for
from tabir_core.aggregation.hook import Payload
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.errors import BudgetError, ProtocolError, RunError, UnfitError
from tabir_core.network.identity import Identity
from tabir_core.network.message import Message
from tabir_core.storage import write_file
from tabir_core.summary import Summary
from tabir_core.task import SiteTask
from tabir_core.tensor_files import save_tensors
from tabir_core.tensors import Layout, Tensors, check_layout, first_non_finite, layout_bytes, layout_of
from tabir_protos import federation_pb2 as wire

log = logging.getLogger(__name__)

DECLINES = {BudgetError: wire.DECLINE_BUDGET, UnfitError: wire.DECLINE_UNFIT, ProtocolError: wire.DECLINE_DISTRUST}


@dataclass
class _OpenAttempt:
    id: str
    receipt: str
    protocol: Generator[Payload, Payload, None]
    phase: int = 0


class Site:
    def __init__(
        self,
        agreement: Agreement,
        task: SiteTask,
        identity: Identity,
        folder: Path,
        max_epsilon: float | None = None,
        public_rows: int | None = None,
    ) -> None:
        self.agreement, self.identity, self.folder = agreement, identity, folder
        self._task = task
        self._max_epsilon, self._public_rows = max_epsilon, public_rows
        self._private = agreement.settings.private
        self._attempt: _OpenAttempt | None = None
        # The latest round that the site was asked to take part in, and the epsilon that it last reported.
        self.round, self.spent = 0, 0.0
        # Set when the run ends.
        self.summary: Summary | None = None

    # Opened on first use. A large simulation without DP sends no hello, and so keeps nothing on disk for most sites.
    @cached_property
    def _ledger(self) -> Ledger:
        ledger = Ledger(self.folder)
        if self._max_epsilon is not None:
            ledger.set_max_epsilon(self._max_epsilon)
        return ledger

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self._ledger, self.agreement.digest, self.agreement.settings, self._task, self._public_rows)

    @property
    def _weight(self) -> int:
        return self._budget.weight if self._private else self._task.rows

    def hello(self) -> wire.Hello:
        self.spent = self._budget.spent
        terms, state_id = self.agreement.terms, self._ledger.id
        return wire.Hello(protocol=wire.PROTOCOL_VERSION, terms=terms, rows=self._weight, state_id=state_id)

    def check(self, envelope: wire.Envelope, layout: Layout) -> None:
        """What can be refused from the envelope alone, before any tensor is received."""
        shapes = self.agreement.shapes
        match envelope.WhichOneof("kind"):
            case "open":
                check_layout(layout, shapes.broadcast)
            case "finish":
                check_layout(layout, shapes.result)
            case "step" if layout_bytes(layout) <= self.agreement.aggregation.largest_request(shapes.contribution):
                pass
            case _:
                raise ProtocolError("the request is of an unknown kind, or larger than this job allows")

    def answer(self, request: Message) -> Message:
        """Anything that this raises ends the site's work; `failure` then gives all that the coordinator may know."""
        envelope = request.envelope
        try:
            self.check(envelope, request.layout)
            tensors = request.tensors if isinstance(request.tensors, Broadcast) else Broadcast(request.tensors)
            if name := tensors.first_non_finite:
                raise ProtocolError(f"the coordinator's {name} holds NaN or infinity")
            if envelope.HasField("finish"):
                self._finish(request)
                return self._reply(request)
            if envelope.HasField("open"):
                self._attempt = None
                self._attempt = attempt = self._open(envelope.open, tensors)
                return self._reply(request, next(attempt.protocol), attempt.receipt)
            return self._step(request)
        except (BudgetError, UnfitError, ProtocolError) as error:
            self._attempt = None
            log.warning("%s declines: %s", self.identity.name, error)
            return self._reply(request, declined=DECLINES[type(error)])

    def failure(self, request: Message, error: BaseException) -> Message:
        lost = isinstance(error, LostStateError)
        return self._reply(request, declined=wire.DECLINE_LOST_STATE if lost else wire.DECLINE_FAILED)

    def _open(self, opening: wire.Open, broadcast: Broadcast) -> _OpenAttempt:
        settings, cohort = self.agreement.settings, set(opening.cohort)
        if (
            self.identity.name not in cohort
            or not settings.quorum <= len(cohort) == len(opening.cohort) <= settings.cohort
        ):
            raise ProtocolError("the cohort lacks this site, repeats a name, or is not of the size that the job allows")
        if not 1 <= opening.round <= settings.training.rounds or opening.cohort_weight < self._weight:
            raise ProtocolError("the round's number or the cohort's weight is impossible")
        self.round = opening.round
        receipt, contribution = self._contribution(opening, broadcast)
        if name := first_non_finite(contribution):
            raise UnfitError(
                f"{name} is not finite in round {opening.round}. Lower the learning rate, or scale the data."
            )
        attempt = self.agreement.attempt(opening, broadcast, self.identity)
        protocol = self.agreement.aggregation.protect(attempt, contribution, self._weight)
        return _OpenAttempt(opening.attempt, receipt, protocol)

    def _contribution(self, opening: wire.Open, broadcast: Broadcast) -> tuple[str, Tensors]:
        """A receipt and what it stands for, already charged."""
        if self.agreement.settings.shares_noise:
            # Always afresh: one value in two sums could be isolated, with only this site's share of the noise on it.
            if opening.last_counted and not self._ledger.has(opening.last_counted):
                raise LostStateError(self.folder)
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
        updates = Updates(self.folder, self._ledger.id, self.agreement.digest, opening.run)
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
        try:
            contribution, state = self._task.contribute(broadcast, state, opening.round, gate)
            if layout_of(contribution) != self.agreement.shapes.contribution:
                raise RunError("The strategy's contribution must have the same names, shapes and types every round.")
        except Exception:
            self._charge(release, gate.used.steps if gate else 0)  # that it failed is news of the noised steps
            raise
        return Update(contribution, state, release, gate.used.steps if gate else 0, opening.last_counted)

    def _charge(self, release: str, steps: int) -> None:
        if steps:
            self._budget.charge(release, steps)

    def _step(self, request: Message) -> Message:
        step, attempt = request.envelope.step, self._attempt
        if attempt is None or (step.attempt, step.phase) != (attempt.id, attempt.phase + 1):
            return self._reply(request, declined=wire.DECLINE_NOT_IN_ATTEMPT)
        attempt.phase += 1
        try:
            payload = attempt.protocol.send(Payload(request.envelope.body, request.tensors))
        except StopIteration:
            raise ProtocolError("the coordinator went on after the last phase of aggregation") from None
        return self._reply(request, payload, attempt.receipt)

    def _finish(self, request: Message) -> None:
        try:
            summary = Summary.model_validate_json(request.envelope.finish.summary_json)
        except ValidationError:
            raise ProtocolError("the run's summary is malformed") from None
        save_tensors(self.folder / "model.safetensors", self._task.export(request.tensors))
        write_file(self.folder / "summary.json", summary.model_dump_json(indent=2) + "\n")
        self._attempt, self.summary = None, summary

    def _reply(
        self,
        request: Message,
        payload: Payload | None = None,
        receipt: str = "",
        declined: wire.Decline = wire.DECLINE_NONE,
    ) -> Message:
        payload = payload or Payload()
        self.spent = self._budget.spent if self._private else 0.0
        reply = wire.Reply(declined=declined, receipt=receipt, epsilon=self.spent)
        return Message(wire.Envelope(id=request.envelope.id, reply=reply, body=payload.body), payload.tensors)
