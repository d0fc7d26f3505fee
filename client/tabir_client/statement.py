"""A report of a ledger's total spending, which another accountant can check. None stands for an unbounded epsilon."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tabir_client.history import History
from tabir_client.ledger import FILE, Cap, Ledger, Spending, unit_name
from tabir_core.errors import InputError
from tabir_core.privacy.accounting import compose, spent_so_far

# Two of the PRV accountant's bounds may differ by this much for the same events.
ACCOUNTANT_ERROR = 0.02


class EventStatement(BaseModel):
    """One job's releases, in the terms that a privacy accountant takes."""

    noise_multiplier: float
    sample_rate: float
    steps: int
    mechanism: str
    # With shared noise, the multiplier is that of the sum, and holds only if this does.
    assumption: str | None


class JobStatement(BaseModel):
    """One job's privacy parameters, and what it has spent so far."""

    digest: str
    mode: str
    assumption: str | None
    epsilon: float | None
    max_epsilon: float | None
    delta: float
    public_rows: int
    noise_multiplier: float
    sample_rate: float
    steps: int
    planned_steps: int


class Statement(BaseModel):
    """A site's total privacy spending, and the jobs that make it up.

    Attributes:
        format: The version of this report's format.
        epsilon: The most that any one record or person has spent, over all jobs and their scoring.
        delta: The delta at which `epsilon` holds.
        max_epsilon: The site's cap.
        room: A further job at this delta fits under the cap if its epsilon is at most this. None if there is no cap.
        unit: The privacy unit: `row`, or the column that names a person.
        accountant: The name of the accountant that composed the events.
        events: The events that compose to `epsilon`.
        jobs: The jobs that have made releases.
        held_out: A statement for the scoring of held-out records by itself.
        epsilon_of_both: With `held_out`, what `epsilon` would be without any proof that held-out records are of other
            people.
    """

    format: Literal[1] = 1
    epsilon: float | None
    delta: float
    max_epsilon: float | None
    room: float | None
    unit: str | None
    accountant: str
    events: list[EventStatement]
    jobs: list[JobStatement]
    held_out: "Statement | None" = None
    epsilon_of_both: float | None = None


def statement(folder: Path) -> Statement:
    """Builds the statement from a state folder's ledgers, and changes nothing in the folder."""
    if not (folder / FILE).exists():
        raise InputError(f"{folder} holds no ledger. Give a site's --state folder, or RUN/sites/NAME.")
    ledger = Ledger(folder, snapshot=True)
    history = History.read(ledger, folder)
    cap, unit = ledger.cap([spending.account for spending in history.all]), ledger.unit
    found = _statement(history, cap, unit)
    if history.held_out:
        found.held_out = _statement(History(history.held_out, [], set()), cap, unit)
        found.held_out.room = found.room
        found.epsilon_of_both = _bounded(compose((spending.event for spending in history.all), cap.delta).epsilon)
    return found


def _statement(history: History, cap: Cap, unit: str | None) -> Statement:
    total = history.total(cap.delta)
    return Statement(
        epsilon=_bounded(total.epsilon),
        delta=cap.delta,
        max_epsilon=_bounded(cap.epsilon),
        room=_room(total.epsilon, cap.epsilon),
        unit=unit and unit_name(unit),
        accountant=compose((spending.event for spending in total.counted), cap.delta).accountant,
        events=[EventStatement(**asdict(own.event), assumption=own.account.assumption) for own in total.counted],
        jobs=[_job(spending) for spending in history.training],
    )


def _room(spent: float, cap: float) -> float | None:
    """Returns an epsilon that is sure to fit under the cap, whatever the job, or None if there is no cap.

    It assumes that epsilons add up in full, which they do only for Laplace noise.
    """
    if cap == math.inf:
        return None
    return max(0.0, math.floor(100 * max(-1, cap - spent - ACCOUNTANT_ERROR * bool(spent))) / 100)


def _job(spending: Spending) -> JobStatement:
    account = spending.account
    spent = spent_so_far(account.plan, spending.steps, account.delta)
    limits = {"max_epsilon": _bounded(account.epsilon), "planned_steps": account.plan.steps}
    return JobStatement.model_validate(asdict(account) | asdict(spending.event) | limits | {"epsilon": _bounded(spent)})


def _bounded(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None
