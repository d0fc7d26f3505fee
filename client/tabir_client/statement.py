"""What a ledger adds up to, in a form that another accountant can check. None stands for an unbounded epsilon."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tabir_client.ledger import FILE, HELD_OUT, Ledger, Spending
from tabir_core.privacy.accounting import compose, grouped, spent_so_far


class EventStatement(BaseModel):
    noise_multiplier: float
    sample_rate: float
    steps: int
    mechanism: str
    # With shared noise, the multiplier is that of the sum, and holds only if this does.
    assumption: str | None


class JobStatement(BaseModel):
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
    format: Literal[1] = 1
    epsilon: float | None
    delta: float
    max_epsilon: float | None
    accountant: str
    events: list[EventStatement]
    jobs: list[JobStatement]
    held_out: "Statement | None" = None
    # With `held_out`: for a record that has been on both sides.
    epsilon_of_both: float | None = None


def statement(folder: Path) -> Statement:
    ledger = Ledger(folder, create=False)
    history = ledger.spending()
    cap, events = ledger.cap([spending.account for spending in history]), grouped(s.event for s in history)
    total, jobs = compose(events, cap.delta), [_job(spending) for spending in history]
    held_out = Ledger(folder / HELD_OUT, create=False).spending() if (folder / HELD_OUT / FILE).exists() else []
    both = compose((spending.event for spending in [*history, *held_out]), cap.delta) if held_out and history else None
    return Statement(
        epsilon=jobs[0].epsilon if len(jobs) == 1 else _bounded(total.epsilon),
        delta=cap.delta,
        max_epsilon=_bounded(cap.epsilon),
        accountant=total.accountant,
        events=[EventStatement(**asdict(spent.event), assumption=spent.account.assumption) for spent in history],
        jobs=jobs,
        held_out=statement(folder / HELD_OUT) if held_out else None,
        epsilon_of_both=both and _bounded(both.epsilon),
    )


def _job(spending: Spending) -> JobStatement:
    account, plan = spending.account, spending.account.plan
    return JobStatement(
        digest=account.digest,
        mode=account.mode,
        assumption=account.assumption,
        epsilon=_bounded(spent_so_far(plan, spending.steps, account.delta)),
        max_epsilon=_bounded(account.epsilon),
        delta=account.delta,
        public_rows=account.public_rows,
        noise_multiplier=plan.noise_multiplier,
        sample_rate=plan.sample_rate,
        steps=spending.steps,
        planned_steps=plan.steps,
    )


def _bounded(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None
