"""Ways to deal one file's records among simulated sites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tabir_core.data.records import Records, Subset, in_order
from tabir_core.data.units import Units
from tabir_core.errors import InputError
from tabir_core.seeds import derive_seed

Positions = NDArray[np.int64]

REGRESSION_BINS = 10


@dataclass(frozen=True)
class Partitions(Sequence[Subset]):
    """Each site's records, made when they are asked for."""

    whole: Records
    # The records' positions, site after site.
    order: torch.Tensor
    starts: list[int]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, site: int) -> Subset:  # type: ignore[override]
        site = range(len(self))[site]
        return Subset(self.whole, self.order[self.starts[site] : self.starts[site + 1]])


def split(records: Records, sites: int, how: str, seed: int) -> Partitions:
    """`how` is `iid`, `dirichlet:A` or `labels:K`. Every record goes to one site, and every site gets some."""
    units = Units(records)
    if len(units) < sites:
        kind = "records" if units.owners is None else "people"
        raise InputError(f"{len(units)} {kind} cannot be split among {sites} sites. Lower federation.sites.")
    rng = np.random.default_rng(derive_seed(seed, "split"))
    # A person stays whole, and goes by the label of their first record.
    of_record = slice(None) if units.owners is None else units.owners.numpy()
    first = slice(None) if units.owners is None else np.unique(units.owners.numpy(), return_index=True)[1]
    match how.lower().replace(" ", "").split(":"):
        case ["iid"]:
            owners = rng.permutation(len(units)) % sites
        case ["dirichlet", alpha] if 0 < _number(alpha) < math.inf:
            owners = _dirichlet(_labels(records)[first], sites, float(alpha), rng)
        case ["labels", count] if count.isdecimal() and int(count) > 0:
            owners = _by_label(_labels(records)[first], sites, int(count), rng)
        case _:
            raise InputError(f"--split is iid, dirichlet:A with A above 0, or labels:K with K from 1; not {how!r}.")
    owners = owners[of_record]
    starts = [0, *np.bincount(owners, minlength=sites).cumsum().tolist()]
    return Partitions(records, torch.from_numpy(np.argsort(owners, kind="stable")), starts)


def _dirichlet(labels: Positions, sites: int, alpha: float, rng: np.random.Generator) -> Positions:
    """Each class is dealt in proportions drawn from Dirichlet(alpha): the smaller alpha, the more skewed."""
    owners = np.empty_like(labels)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        owners[members] = rng.choice(sites, len(members), p=rng.dirichlet(np.full(sites, alpha)))
    empty = np.setdiff1d(np.arange(sites), owners)
    spare = np.setdiff1d(np.arange(len(owners)), np.unique(owners, return_index=True)[1])
    owners[rng.choice(spare, len(empty), replace=False)] = empty
    return owners


def _by_label(labels: Positions, sites: int, count: int, rng: np.random.Generator) -> Positions:
    """Each site holds `count` classes, and each class is shared evenly among the sites that hold it."""
    classes = rng.permutation(np.unique(labels))
    if not (fewest := math.ceil(len(classes) / sites)) <= count <= len(classes):
        raise InputError(
            f"With {len(classes)} classes and {sites} sites, labels:K needs K from {fewest} to {len(classes)}."
        )
    owners = np.empty_like(labels)
    for index, label in enumerate(classes):
        holders = np.arange(index, sites * count, len(classes)) // count
        members = rng.permutation(np.flatnonzero(labels == label))
        owners[members] = np.resize(holders, len(members))
    if len(np.unique(owners)) < sites:
        raise InputError(f"labels:{count} leaves some of the {sites} sites without records. Use fewer sites.")
    return owners


def _labels(records: Records) -> Positions:
    targets = torch.cat([batch.targets for batch in in_order(records)])
    if targets[0].numel() > 1:
        raise InputError("Only --split iid can deal records that have several labels each.")
    labels = targets.flatten().cpu().numpy()
    if targets.is_floating_point():
        labels = np.searchsorted(np.quantile(labels, np.arange(1, REGRESSION_BINS) / REGRESSION_BINS), labels)
    return labels


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
