"""`tabir check`: all that a site can find out about a job by itself, with no network and no release."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from tabir.deployment.coordinator import describe
from tabir.simulation.scenario import Sources, with_images_described
from tabir.tasks.halves import halves_of
from tabir_client.budget import check_delta, rounded_count
from tabir_core.data.loading import load_records
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.settings import Settings
from tabir_core.job.toml import read_toml
from tabir_core.network.shared_key import SHARED_KEY
from tabir_core.privacy import accounting
from tabir_core.task import SiteTask
from tabir_core.tensors import layout_bytes


@dataclass
class Check:
    plan: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def step(self) -> Iterator[None]:
        """A problem ends the step, and the others go on."""
        try:
            yield
        except InputError as error:
            self.problems += str(error).splitlines()


def check(job_file: Path, data: Path, test: Path | None, overrides: list[str], public_rows: int | None) -> Check:
    found, records, held_out, halves = Check(), None, None, None
    written = job = Job.of(read_toml(job_file), job_file, overrides, allow_draft=True)
    with found.step():
        job.refuse_draft()
    with found.step():
        job = with_images_described(job, [data])
        records = load_records(job, data)
        job = Sources([records], [data]).complete(job)
    with found.step():
        held_out = load_records(job, test) if test else None
    if records or job.schema or (job.settings.data.shape and job.settings.data.classes):
        with found.step():
            halves = halves_of(job)
    found.plan += [
        f'{key} has no effect with privacy.mode = "{job.settings.privacy.mode}".' for key in job.ignored_keys()
    ]
    if halves is None or records is None:
        return found
    if job.settings.data != written.settings.data:
        given = written.settings.data.model_dump()
        lacking = [f"{k} = {json.dumps(v)}" for k, v in job.settings.data.model_dump().items() if v != given[k]]
        found.plan.append(f"A simulation infers these. For a deployment, add them under [data]: {'; '.join(lacking)}.")
    aggregation, layout = halves.agreement.aggregation, halves.agreement.shapes.contribution
    with found.step():
        aggregation.check_site()
    if held_out:
        with found.step():
            halves.try_held_out([held_out], [records])
    with found.step():
        halves.try_out(records, data)
        found.plan += [
            f"{data}: {len(records):,} records. A round's contribution is {decimal(layout_bytes(layout))}.",
            describe(job.settings),
            *filter(None, [aggregation.describe(layout)]),
        ]
        if aggregation.needs_shared_key:
            found.plan.append(f"This site's identity folder will need {SHARED_KEY}; see `tabir certs share --help`.")
        found.plan += _privacy_plan(job.settings, halves.site_half("check", records), public_rows)
    return found


def _privacy_plan(settings: Settings, task: SiteTask, public_rows: int | None) -> list[str]:
    if not settings.private:
        return ["Nothing bounds what this job reveals about a record."]
    privacy, rows = settings.privacy, public_rows or rounded_count(task.rows)
    check_delta(privacy.delta, max(task.rows, rows))
    rate, steps = task.releases(rows)
    plan = accounting.plan_for(settings, rate, steps)
    spent, spare = accounting.compose([plan], privacy.delta), settings.spare_attempts
    lines = {
        f"public {'people' if privacy.person_column else 'rows'}": f"{rows:,}",
        "sample rate": f"{rate:.4g}, or about {rate * rows:,.0f} a step",
        "steps": f"{plan.steps:,}: {steps:,} in each of {settings.rounds:,} rounds"
        + f" and {spare} retries" * bool(spare),
        "noise multiplier": f"{plan.noise_multiplier:.3f}"
        + f", on a clip of {privacy.clip:g}" * (settings.task == "train"),
        "epsilon": f"{spent.epsilon:.3f} at delta {privacy.delta:g} ({spent.accountant})",
        "dropouts survived": f"{settings.cohort - settings.quorum} of {settings.cohort} sites",
    }
    return ["The privacy plan, for this file as one site:", *(f"  {name:<18} {value}" for name, value in lines.items())]
