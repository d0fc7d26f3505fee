"""Which sites the truth is from, and which of their updates to attack."""

from collections.abc import Iterable, Mapping

import torch

from tabir_audit.inversion.evidence import Evidence, read_evidence, trainable_alone, work_of
from tabir_audit.layers import twice_differentiable
from tabir_client.budget import rounded_count, two_figures
from tabir_core.data.records import Joined, Records
from tabir_core.data.units import Units
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner
from tabir_core.tensors import Tensors
from tabir_simulation.subject import Subject

MOST_COMPARED = 1024
# Private sites round their row counts, so all of their records may be only this share of the sum.
ROUNDING = 0.9


def most_exposed(subject: Subject, round_number: int, truth: Records) -> str:
    """Of the sites that the truth covers, the one whose update mixes the fewest records.

    Sizes show which those are. Between equals, it is the one whose update looks most like these records' own.
    """
    settings, rows = subject.job.settings, subject.captures[round_number].weights
    if len(rows) < settings.federation.sites and len(truth) < sum(rows.values()):
        raise InputError(
            f"Not every site is in round {round_number}, so name the truth's with --site: {', '.join(rows):.300}."
        )

    def size(records: Records) -> int:
        """As a site with these records would declare it."""
        if not settings.guarantee:
            return len(records)
        units = len(Units(records))
        return two_figures(units) if two_figures(units) in rows.values() else rounded_count(units)

    files = truth.parts if isinstance(truth, Joined) else [truth]
    is_by_site = all(size(file) in rows.values() for file in files)
    own = min(files, key=size) if is_by_site else truth
    if is_by_site:
        covered = [site for site in rows if rows[site] == size(own)]
    elif size(truth) >= sum(rows.values()) * (ROUNDING if settings.guarantee else 1):
        covered = list(rows)
    else:
        covered = [site for site in rows if could_hold(size(truth), rows, [site])]
    # A record hides less among few, and is likelier to be drawn at a small site.
    cover = {site: (work_of(settings, rows[site]).records, rows[site]) for site in covered}
    least = min(cover.values(), default=None)
    sites = [site for site in covered if cover[site] == least] or list(rows)
    return max(sites, key=lambda site: len(sites) == 1 or likeness(read_evidence(subject, round_number, site), own))


def could_hold(size: int, rows: Mapping[str, int], sites: Iterable[str]) -> bool:
    """Whether so many records can be all of these sites', and all of some others'."""
    named, totals = set(sites), 1  # a bit for each total that some of the others add up to
    for site in rows.keys() - named:
        totals |= totals << rows[site]
    rest = size - sum(rows[site] for site in named)
    return rest >= 0 and bool(totals >> rest & 1)


def likeness(evidence: Evidence, records: Records) -> float:
    """The cosine between the update and these records' own gradient."""
    return cosine(gradient_of(evidence.learner, records, evidence), evidence.gradient)


def gradient_of(learner: Learner, records: Records, like: Evidence) -> Tensors:
    """Or its signs, if the evidence has no more."""
    batch = trainable_alone(learner, records.take(torch.randperm(len(records))[:MOST_COMPARED].sort().values))
    with twice_differentiable(learner.module):
        gradient = learner.gradient(learner.weighted_loss(batch))
    return gradient.map(torch.sign) if like.signs_only else gradient


def cosine(first: Tensors, second: Tensors) -> float:
    flat = [torch.cat([each[name].flatten() for name in first]).double() for each in (first, second)]
    return float(torch.cosine_similarity(flat[0], flat[1], 0, eps=1e-30))
