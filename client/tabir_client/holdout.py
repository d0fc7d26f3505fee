"""A site's training and held-out records, and whether the two sets are proven to be of different people."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from tabir_core.data.records import Records, Subset
from tabir_core.data.units import Units
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.tensors import raw_bytes
from tabir_ingest.hashing import unit_hashes


@dataclass(frozen=True)
class Holdout:
    """A site's training and held-out records, with the names by which its ledger knows the two sets.

    The names never leave the site. If both sets have one, they have nobody in common, and so each may spend the whole
    epsilon.

    Attributes:
        training: The records to train on.
        held_out: The records to score on, if any.
        training_name: The ledger's name for `training`. It is empty if nothing identifies the people in the set.
        held_out_name: The same for `held_out`.
        share: The job's `data.holdout`, if Tabir made the split.
    """

    training: Records
    held_out: Records | None = None
    training_name: str = ""
    held_out_name: str = ""
    share: float = 0.0

    @classmethod
    def of(cls, job: Job, records: Records, held_out: Records | None, holdout_key: Callable[[], bytes]) -> Self:
        """Splits the records as the job's `data.holdout` says, or else pairs them with the operator's `held_out` file.

        `holdout_key` is called only if the job sets `data.holdout`.
        """
        share = job.settings.data.holdout
        if share and held_out is not None:
            raise InputError("The job's data.holdout keeps records back for scoring, so leave out the held-out file.")
        if not share:
            return cls.of_files(records, held_out)
        # Where ids may repeat, one record more could change which of their columns are unique.
        id_column = None if job.settings.privacy.unit == "row" else next(iter(records.ids()), None)
        return cls.by_holdout(records, share, holdout_key(), id_column)

    @classmethod
    def of_files(cls, training: Records, held_out: Records | None) -> Self:
        """Pairs the operator's own two files.

        They are proven disjoint only by an id for every record, in a column that both have.
        """
        ours, theirs = training.identifiers(), {} if held_out is None else held_out.identifiers()
        column = next((name for name in ours if name in theirs), next(iter(ours), None))
        if column is None:
            return cls(training, held_out)
        are_apart = column in theirs and not torch.isin(theirs[column], ours[column]).any()
        return cls(training, held_out, _name(column, ours[column]), _name(column, theirs[column]) if are_apart else "")

    @classmethod
    def by_holdout(cls, records: Records, share: float, key: bytes, id_column: str | None) -> Self:
        """Holds out each unit whose keyed hash falls below `share`, so that no record's side depends on another."""
        hashes = unit_hashes(records, key, id_column)
        is_held_out = hashes < share
        training, held_out = (Subset(records, side.nonzero()[:, 0]) for side in (~is_held_out, is_held_out))
        # An id keeps its side whatever becomes of the file. A record without one may change sides if it is edited.
        is_by_id = id_column in records.identifiers()
        division = f"{key.hex()} {share} " + (f"by {id_column}" if is_by_id else _name("", hashes))
        name = hashlib.sha256(division.encode()).hexdigest()
        return cls(training, held_out, f"{name} training", f"{name} held out", share)

    @property
    def are_disjoint(self) -> bool:
        return bool(self.training_name and self.held_out_name)

    @cached_property
    def held_back(self) -> int:
        """How many of the site's units `data.holdout` took from training."""
        return len(Units(self.held_out)) if self.share and self.held_out else 0


def _name(column: str, values: Tensor) -> str:
    return hashlib.sha256(column.encode() + raw_bytes(values.unique())).hexdigest()
