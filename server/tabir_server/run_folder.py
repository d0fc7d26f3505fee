"""The run folder: checkpoints, from which a run resumes, and the files that users read."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from torch import Tensor

from tabir_core.errors import InputError, RunError
from tabir_core.job.terms import Terms, differences
from tabir_core.storage import read_file, write_file, writing
from tabir_core.summary import Summary
from tabir_core.tensor_files import DamagedFileError, load_tensors, save_tensors
from tabir_core.tensors import Tensors

log = logging.getLogger(__name__)


class RoundRecord(BaseModel):
    """A line of rounds.jsonl."""

    format: Literal[1] = 1
    round: int
    seconds: float
    sites: list[str]
    metrics: dict[str, float]
    # The most that any site has spent so far; None where DP is off.
    epsilon: float | None
    attempts: int


class Progress(BaseModel):
    """All that the engine must remember, beside the task's tensors. Cohorts follow from the seed and the round."""

    run: str
    terms: dict[str, str]
    last: RoundRecord | None = None
    weights: dict[str, int] = {}
    # The receipt of each site's latest contribution to a committed round.
    last_counted: dict[str, str] = {}
    epsilons: dict[str, float] = {}
    # How many sites to wait for on starting.
    attending: int

    @property
    def round(self) -> int:
        return self.last.round if self.last else 0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._log = path / "rounds.jsonl"
        self._checkpoints = path / "checkpoints"

    def resume(self, terms: Terms) -> tuple[Progress, Tensors] | None:
        """The last commit that is whole, with the log of rounds set back to match it."""
        paths = sorted(self._checkpoints.glob("round-*.safetensors"), reverse=True)
        if not paths and (self._log.exists() or (self.path / "model.safetensors").exists()):
            raise InputError(f"{self.path} holds results but no checkpoint to resume from. Choose another folder.")
        for path in paths:
            try:
                state, note = load_tensors(path)
            except DamagedFileError as error:
                log.warning("%s", error)
                continue
            progress = Progress.model_validate_json(note)
            if mismatch := differences(progress.terms, terms, "there", "now"):
                raise InputError(f"{self.path} holds a run of another job: {mismatch}. Choose another folder.")
            earlier = [record for record in self.records() if record.round < progress.round]
            write_file(self._log, "".join(_line(record) for record in [*earlier, progress.last] if record))
            return progress, state
        if paths:
            raise RunError(
                f"Every checkpoint in {self._checkpoints} is damaged. Restore one, or choose another folder."
            )
        return None

    def commit(self, progress: Progress, state: Mapping[str, Tensor]) -> None:
        """A round counts from the moment that its checkpoint is in place. The one before is kept to fall back on."""
        kept = [
            self._checkpoints / f"round-{number:09d}.safetensors" for number in (progress.round, progress.round - 1)
        ]
        save_tensors(kept[0], state, progress.model_dump_json())
        with writing(self._log):
            with self._log.open("a", encoding="utf-8") as file:
                file.write(_line(progress.last) if progress.last else "")
                file.flush()
                os.fsync(file.fileno())
            for path in self._checkpoints.glob("round-*.safetensors"):
                if path not in kept:
                    path.unlink()

    def records(self) -> list[RoundRecord]:
        records = []
        for line in read_file(self._log).splitlines() if self._log.exists() else []:
            try:
                records.append(RoundRecord.model_validate_json(line))
            except ValidationError:
                log.warning("%s has a damaged line, which is left out.", self._log)
        return records

    def publish(self, model: Mapping[str, Tensor], summary: Summary) -> None:
        save_tensors(self.path / "model.safetensors", model)
        write_file(self.path / "summary.json", summary.model_dump_json(indent=2) + "\n")

    def summary(self) -> Summary:
        path = self.path / "summary.json"
        try:
            return Summary.model_validate_json(read_file(path))
        except ValidationError:
            raise InputError(f"{path} is damaged, or from a newer Tabir. Resuming the run writes it again.") from None

    def delivered(self, ending: str) -> set[str]:
        """The sites that have confirmed this ending of the run."""
        path = self._checkpoints / "delivered.txt"
        first, *sites = read_file(path).decode(errors="replace").split("\n") if path.exists() else [""]
        return set(sites) if first == ending else set()

    def note_delivered(self, ending: str, sites: set[str]) -> None:
        write_file(self._checkpoints / "delivered.txt", "\n".join([ending, *sorted(sites)]))


def _line(record: RoundRecord) -> str:
    return record.model_dump_json() + "\n"
