"""`tabir audit inversion`: attacks one captured round, and scores the result."""

import io
import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tabir_audit.exhibits import Exhibit, side_by_side
from tabir_audit.findings import Audit, Control, Figures, Findings, counted
from tabir_audit.inversion.attacks import Effort, Guesses, attack
from tabir_audit.inversion.evidence import Evidence, of_no_record, of_one_record, read_evidence
from tabir_audit.inversion.scoring import Score, score
from tabir_audit.spaces import space_of
from tabir_audit.spaces.space import Space
from tabir_audit.subject import Subject, defences_of
from tabir_core.data.facts import Facts
from tabir_core.data.records import Batch, Records, holds_bytes, in_order
from tabir_core.errors import InputError

log = logging.getLogger(__name__)

KNOWLEDGE = [
    "the job, the model that was broadcast, and each site's row count",
    "the shape and the public bounds of a record, but no record and no label",
]


@dataclass(frozen=True)
class Outcome:
    guesses: Guesses
    scores: dict[str, Score]

    @property
    def worst(self) -> Score:
        """For the records' owner: the attack that rebuilt most of them, or else the one that the attacker chose."""
        return self.scores[
            max(self.scores, key=lambda n: (self.scores[n].figures["rebuilt"], n == self.guesses.chosen))
        ]

    def figures(self) -> dict[str, Figures]:
        return {
            name: self.scores[name].figures
            | {"mismatch": own.mismatch}
            | ({"prior_weight": own.prior_weight} if own.prior_weight else {})
            for name, own in self.guesses.found.items()
        }


class Bench:
    """Runs attacks and scores them. It holds the truth, and passes none of it on."""

    def __init__(self, subject: Subject, truth: Records, effort: Effort) -> None:
        self.space: Space = space_of(subject.job, subject.learner, truth)
        self._records, self._effort = truth, effort
        batches = list(in_order(truth))
        inputs = torch.cat([subject.learner.prepare(batch).inputs.cpu() for batch in batches])
        self.truth, self.labels = (
            inputs.float() if inputs.is_floating_point() else inputs,
            torch.cat([batch.targets for batch in batches]),
        )
        classes = Facts.of(subject.job).classes
        self._classes = len(classes) if classes and self.labels.dim() == 1 else None

    def guess(self, evidence: Evidence, *, brief: bool = False, stop_if_exact: bool = False) -> Guesses:
        effort = replace(self._effort, iterations=max(1, self._effort.iterations // 3)) if brief else self._effort
        return attack(evidence, self.space, self._classes, effort, stop_if_exact=stop_if_exact)

    def scored(self, guesses: Guesses) -> Outcome:
        return Outcome(
            guesses,
            {name: score(self.space, own, self.truth, self._records.people()) for name, own in guesses.inputs.items()},
        )

    def must_leak(self, evidence: Evidence) -> tuple[Control, Score]:
        """Some records are harder than others, so one that stands gets a second, and a full, try."""
        for position, brief in ((0, True), (len(self.truth) - 1, False)):
            record: Batch = self._records.take(torch.tensor([position]))
            worst = self.scored(self.guess(of_one_record(evidence, record), brief=brief, stop_if_exact=True)).worst
            if worst.leaks:
                break
        return Control(case="the undefended gradient of one record", leaked=worst.leaks, figures=worst.figures), worst

    def must_not_leak(self, evidence: Evidence) -> tuple[Control, Score]:
        worst = self.scored(self.guess(of_no_record(evidence), brief=True)).worst
        return Control(case="an update of pure noise", leaked=worst.leaks, figures=worst.figures), worst

    def exhibit(self, found: Score, most: int | None = None) -> Exhibit:
        order = (~found.rebuilt).int().argsort(stable=True)[:most]
        versions = {
            "True record": found.matches,
            "Rebuilt from the update": found.guesses,
            "Best guess without it": found.baseline,
        }
        return side_by_side(self.space, {caption: records[order] for caption, records in versions.items()})


def audit_inversion(subject: Subject, truth: Records, round_number: int, site: str | None, effort: Effort) -> Audit:
    capture, bench = subject.captures[round_number], Bench(subject, truth, effort)
    if site and site not in capture.weights:
        raise InputError(
            f"Round {round_number} has no contribution from {site}. It has: {', '.join(capture.weights):.300}."
        )
    if site and not capture.singles:
        log.warning("The coordinator never saw the update of %s by itself, so the sum is attacked.", site)
    site = (site or _owner(subject, round_number, truth)) if capture.singles else None
    evidence = read_evidence(subject, round_number, site)
    target = f"the update of {site}" if site else f"the sum over {counted(len(capture.weights), 'site')}"
    log.info("Attacking %s in round %d, which mixes %s.", target, round_number, counted(evidence.records, "record"))
    outcome = bench.scored(guesses := bench.guess(evidence))
    log.info("Running the controls.")
    (must_leak, leaked), (must_not_leak, noise) = bench.must_leak(evidence), bench.must_not_leak(evidence)

    worst = outcome.worst
    rebuilt = counted(int(worst.rebuilt.sum()), "record") if worst.leaks else "No record"
    details: Figures = {
        "round": round_number,
        "site": site,
        "records": evidence.records,
        "steps": evidence.steps,
        "chosen": guesses.chosen,
    }
    if guesses.labels is not None:
        details["labels_right"] = _overlap(guesses.labels.cpu(), bench.labels[worst.positions])
    if guesses.tokens is not None:
        details["tokens_found"] = float(torch.isin(worst.matches.unique(), guesses.tokens.cpu()).double().mean())
    findings = Findings(
        audit="inversion",
        leak_found=worst.leaks,
        headline=f"{rebuilt} could be rebuilt from {target} in round {round_number}.",
        attacker_knows=[f"{target}, as the coordinator saw it", *KNOWLEDGE],
        attacks=outcome.figures(),
        baseline=worst.baseline_figures,
        must_leak=must_leak,
        must_not_leak=must_not_leak,
        details=details,
        caveat=_doubt_about_truth(subject, evidence, truth),
    )
    page = {
        "defences": defences_of(subject.job.settings),
        "exhibit": bench.exhibit(worst),
        "controls": [bench.exhibit(leaked), bench.exhibit(noise, 4)],
    }
    return Audit(findings, page, _files(bench.space, guesses, as_bytes=holds_bytes(truth)))


def _owner(subject: Subject, round_number: int, truth: Records) -> str:
    """The site whose update looks most like these records' own. Against another's, any attack would fail."""
    weights = subject.captures[round_number].weights
    if len(weights) < subject.job.settings.federation.sites and len(truth) < sum(weights.values()):
        raise InputError(
            f"Not every site is in round {round_number}, so name the truth's with --site: {', '.join(weights):.300}."
        )
    return max(
        weights, key=lambda site: len(weights) == 1 or _likeness(read_evidence(subject, round_number, site), truth)
    )


def _likeness(evidence: Evidence, truth: Records) -> float:
    learner = evidence.learner
    batch = learner.prepare(truth.take(torch.randperm(len(truth))[:1024].repeat(2 if len(truth) == 1 else 1)))
    own, seen = (
        torch.cat([g.flatten() for g in each.values()])
        for each in (learner.gradient(learner.mean_loss(batch)), evidence.gradient)
    )
    return float(torch.cosine_similarity(own.sign() if evidence.signs_only else own, seen, 0))


def _doubt_about_truth(subject: Subject, evidence: Evidence, truth: Records) -> str:
    """Without noise it shows if the truth is not what the update was made from."""
    if subject.job.settings.private:
        return ""
    is_all = len(truth) == evidence.records <= 1024
    if len(truth) < evidence.records or (is_all and _likeness(evidence, truth) < (0.9 if evidence.steps == 1 else 0.5)):
        return "The records given as --truth do not seem to be all of those behind this update."
    return ""


def _overlap(guessed: Tensor, true: Tensor) -> float:
    """The share of the true labels that were guessed, in any order."""
    size = int(max(guessed.max(), true.max())) + 1
    return float(torch.minimum(guessed.bincount(minlength=size), true.bincount(minlength=size)).sum() / len(true))


def _files(space: Space, guesses: Guesses, *, as_bytes: bool) -> dict[str, bytes]:
    x, files = space.files(guesses.inputs[guesses.chosen])
    arrays = {"x": (255 * x).round().clamp(0, 255).byte().numpy() if as_bytes else x.numpy()}
    if guesses.labels is not None and guesses.chosen != "linear":
        arrays["y"] = guesses.labels.cpu().numpy()
    np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return files | {"reconstruction.npz": archive.getvalue()}
