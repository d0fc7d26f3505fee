"""What a simulation is given, and which records that gives each site."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tabir_core.data.facts import infer
from tabir_core.data.images import described
from tabir_core.data.loading import check_records, load_records
from tabir_core.data.records import Records
from tabir_core.data.splits import split
from tabir_core.errors import InputError
from tabir_core.job.job import Job


def site_name(index: int) -> str:
    return f"site-{index}"


def site_index(name: str) -> int:
    return int(name.removeprefix("site-"))


@dataclass(frozen=True)
class Sources:
    """Records for the sites: a set for each, or a single one to split."""

    sets: Sequence[Records]
    names: Sequence[object]
    split: str | None = None

    def deal(self, job: Job) -> Sequence[Records]:
        """Each site's records."""
        if len(self.sets) > 1:
            return self.sets
        return split(self.sets[0], job.settings.federation.sites, self.split or "iid", job.settings.training.seed)

    def complete(self, job: Job) -> Job:
        """The job, with the facts that it leaves out inferred."""
        if (facts := infer(job, self.sets)) == job.settings.data:
            return job
        for name, records in zip(self.names, self.sets, strict=True) if len(self.sets) > 1 else ():
            check_records(records, facts, name)
        return job.with_data(facts)


def check_count(job: Job, count: int, option: str, how: str | None) -> None:
    if count not in (1, sites := job.settings.federation.sites):
        raise InputError(
            f"{job.path} is for {sites} sites, but {option} names {count} files. "
            "Give one for each site, or a single one to split."
        )
    if count > 1 and how:
        raise InputError("--split divides a single --data file. With several, each is one site, so leave it out.")


def with_images_described(job: Job, paths: Sequence[Path]) -> Job:
    data = job.settings.data
    if (
        data.loader
        or job.schema
        or not paths
        or not all(path.is_dir() for path in paths)
        or (data.shape and data.classes)
    ):
        return job
    return job.with_data(described(paths, data))


class Scenario(BaseModel):
    """As files, which a site's own process can read again."""

    job: Path
    data: list[Path]
    held_out: list[Path] = []
    split: str | None = None
    overrides: list[str] = []
    device: str = "auto"

    def load(self) -> tuple[Job, Sources]:
        job = Job.load(self.job, self.overrides)
        check_count(job, len(self.data), "--data", self.split)
        job = with_images_described(job, self.data)
        sources = Sources([load_records(job, path) for path in self.data], self.data, self.split)
        return sources.complete(job), sources

    def load_held_out(self, job: Job) -> Sources | None:
        if not self.held_out:
            return None
        check_count(job, len(self.held_out), "--site-test", None)
        return Sources([load_records(job, path) for path in self.held_out], self.held_out)

    def partition(self, job: Job, index: int, *, held_out: bool = False) -> Records:
        """One site's records, reading no file that is another's alone."""
        paths, how = (self.held_out, None) if held_out else (self.data, self.split)
        if len(paths) > 1:
            return load_records(job, paths[index])
        return Sources([load_records(job, paths[0])], paths, how).deal(job)[index]
