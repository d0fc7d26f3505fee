"""What a simulation is given, and which records that gives each site."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from tabir_core.data.facts import infer
from tabir_core.data.loading import check_records, load_records
from tabir_core.data.records import Records
from tabir_core.data.splits import split
from tabir_core.errors import InputError
from tabir_core.job.job import Job


def site_name(index: int) -> str:
    return f"site-{index}"


def site_index(name: str) -> int:
    return int(name.removeprefix("site-"))


class Scenario(BaseModel):
    job: Path
    # One file for each site, or a single one to split.
    data: list[Path]
    split: str | None = None
    overrides: list[str] = []
    device: str = "auto"

    def load(self) -> tuple[Job, list[Records]]:
        """The job, with the facts that it leaves out inferred, and each file's records."""
        job = Job.load(self.job, self.overrides)
        sites = job.settings.federation.sites
        if len(self.data) not in (1, sites):
            raise InputError(
                f"{self.job} is for {sites} sites, but --data names {len(self.data)} files. "
                "Give one for each site, or a single one to split."
            )
        if len(self.data) > 1 and self.split:
            raise InputError("--split divides a single --data file. With several, each is one site, so leave it out.")
        sources = [load_records(job, path) for path in self.data]
        if (facts := infer(job, sources)) != job.settings.data:
            job = job.with_data(facts)
            for path, records in zip(self.data, sources, strict=True) if len(sources) > 1 else ():
                check_records(records, facts, path)
        return job, sources

    def deal(self, job: Job, sources: list[Records]) -> Sequence[Records]:
        """Each site's records."""
        if len(sources) > 1:
            return sources
        return split(sources[0], job.settings.federation.sites, self.split or "iid", job.settings.training.seed)

    def share(self, job: Job, index: int) -> Records:
        """One site's records, reading no file that is another's alone."""
        if len(self.data) > 1:
            return load_records(job, self.data[index])
        return self.deal(job, [load_records(job, self.data[0])])[index]
