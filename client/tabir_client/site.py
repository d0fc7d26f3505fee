"""A site: it checks the coordinator's requests, and answers them through the aggregation method."""

import logging
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from tabir_client.contributor import Contributor
from tabir_client.sides import Sides
from tabir_client.updates import LostStateError
from tabir_core.aggregation.hook import Payload
from tabir_core.agreement import Agreement, Broadcast
from tabir_core.errors import BudgetError, InputError, ProtocolError, UnfitError
from tabir_core.network.identity import Identity
from tabir_core.network.message import Message
from tabir_core.network.shared_key import SHARED_KEY
from tabir_core.summary import Summary
from tabir_core.task import SiteTask
from tabir_core.tensors import Layout, check_layout, first_non_finite, layout_bytes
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
        scoring: SiteTask | None = None,
        sides: Sides | None = None,
    ) -> None:
        agreement.aggregation.check_site()
        if agreement.aggregation.needs_shared_key and not identity.shared_key:
            raise InputError(
                f"{agreement.settings.aggregation.method} aggregation needs {SHARED_KEY} in the identity folder of "
                f"{identity.name}. Make it with `tabir certs share`, or have another site `seal` it for this one."
            )
        self.agreement, self.identity, self.folder = agreement, identity, folder
        self._task, self._scoring = task, scoring
        self.contributor = Contributor(agreement, task, folder, max_epsilon, public_rows, sides=sides)
        self._scorer = (
            Contributor(agreement, scoring, folder, max_epsilon, held_out=True, sides=sides) if scoring else None
        )
        self._attempt: _OpenAttempt | None = None
        # The latest round that the site was asked to take part in, and the epsilon that it last reported.
        self.round, self.spent = 0, 0.0
        # Set when the run ends.
        self.summary: Summary | None = None

    def hello(self) -> wire.Hello:
        state_id, self.spent = self.contributor.join(), self.contributor.spent
        if self._scorer:
            self._scorer.join()
        return wire.Hello(
            protocol=wire.PROTOCOL_VERSION,
            terms=self.agreement.terms,
            rows=self.contributor.weight,
            state_id=state_id,
            scores=bool(self._scorer),
        )

    def check(self, envelope: wire.Envelope, layout: Layout) -> None:
        """What can be refused from the envelope alone, before any tensor is received."""
        shapes, aggregation = self.agreement.shapes, self.agreement.aggregation
        match envelope.WhichOneof("kind"):
            case "open":
                check_layout(layout, shapes.result if envelope.open.scoring else shapes.broadcast)
            case "finish":
                check_layout(layout, shapes.result)
            case "step" if layout_bytes(layout) <= max(
                map(aggregation.largest_request, (shapes.contribution, shapes.scores))
            ):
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
        contributor, weight = self._scorer if opening.scoring else self.contributor, self.contributor.weight
        if not 1 <= opening.round <= (1 if opening.scoring else settings.rounds) or opening.cohort_weight < weight:
            raise ProtocolError("the round's number or the cohort's weight is impossible")
        if contributor is None:
            raise ProtocolError("this site has no held-out records to score the model on")
        self.round = max(self.round, opening.round) if opening.scoring else opening.round
        receipt, contribution = contributor.contribution(opening, broadcast)
        if opening.scoring and self._scoring:
            self._scoring.save(broadcast, self.folder)  # now, while it has the scores, and not by a second pass
        if name := first_non_finite(contribution):
            raise UnfitError(
                f"{name} is not finite in round {opening.round}. Lower the learning rate, or scale the data."
            )
        attempt = self.agreement.attempt(opening, broadcast, self.identity)
        if attempt.weighted and (opening.scoring or not self.agreement.shapes.weighted):
            contribution = contribution / weight  # a sum already, which is about to be weighted
        protocol = self.agreement.aggregation.protect(attempt, contribution, weight)
        return _OpenAttempt(opening.attempt, receipt, protocol)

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
        for task in filter(None, (self._task, self._scoring)):
            task.save(request.tensors, self.folder)
        summary.write(self.folder)
        self._attempt, self.summary = None, summary

    def _reply(
        self,
        request: Message,
        payload: Payload | None = None,
        receipt: str = "",
        declined: wire.Decline = wire.DECLINE_NONE,
    ) -> Message:
        payload = payload or Payload()
        self.spent = self.contributor.spent
        reply = wire.Reply(declined=declined, receipt=receipt, epsilon=self.spent)
        return Message(wire.Envelope(id=request.envelope.id, reply=reply, body=payload.body), payload.tensors)
