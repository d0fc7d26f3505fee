"""Runs what the audits of tables and of images share: the membership game, its two controls, and the findings."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from tabir_audit import charts
from tabir_audit.findings import Figures, Findings, counted
from tabir_audit.rates import LEAST_EPSILON, LOW_RATES
from tabir_audit.samples import Positions, S
from tabir_audit.side_by_side import MOST_SHOWN
from tabir_audit.synthetic.attacks import View
from tabir_audit.synthetic.files import Files
from tabir_audit.synthetic.game import Game

log = logging.getLogger(__name__)

NAMES = {
    "gen_lra": "Gen-LRA",
    "domias": "DOMIAS",
    "dcr": "DCR",
    "dcr_difference": "DCR difference",
    "dpi": "DPI",
    "classifier": "Classifier",
    "aligned": "Aligned distance",
}
RATES = (0.0, *LOW_RATES)
# Gen-LRA's time grows with the reference records times the targets.
MOST_REFERENCE, MOST_COPIED = 4_000, 500


def sides(files: Files[S]) -> tuple[S, S]:
    """Returns the attacker's reference records and the non-members. With no reference file, the holdout is split."""
    if files.reference:
        return files.reference.head(MOST_REFERENCE), files.holdout
    return files.holdout.split(min(MOST_REFERENCE, len(files.holdout) // 2))


def exposed_figures(members: S, closest: S, as_high: Positions) -> list[Figures]:
    """Lists each exposed member with its closest synthetic record, and how many non-members score as high."""
    rows = zip(members.names.tolist(), closest.names.tolist(), as_high.tolist(), strict=True)
    return [{"row": row, "closest_synthetic_row": near, "non_members_as_high": count} for row, near, count in rows]


class Trial(Generic[S]):
    """Attacks at most `targets` members, and as many non-members. `other_tests` also go into the verdict."""

    def __init__(
        self, files: Files[S], view: Callable[..., View], targets: int, delta: float, other_tests: int
    ) -> None:
        self.files, self.delta, self.noun = files, delta, files.train.noun
        self.members = files.train.head(targets)
        self.reference, others = sides(files)
        self.game = game = Game(others.head(targets), self.reference, view, other_tests)
        log.info("Attacking %d training and %d holdout %ss.", len(self.members), len(game.others), self.noun)
        self.outcome = game.play(self.members, files.synthetic)
        log.info("Attacking the two controls.")
        self.must_leak = replace(game, others=others.head(MOST_COPIED)).must_leak(self.members.head(MOST_COPIED))
        self.must_not_leak = game.must_not_leak(files.train, targets)

        self.attacks = attacks = {name: each.figures(delta, RATES) for name, each in self.outcome.attacks.items()}
        attacks["gen_lra"]["k"] = self.outcome.best_k
        self.surest = max(attacks, key=lambda name: (attacks[name]["epsilon_lower_bound"], attacks[name]["auc"]))

    def most_exposed(self) -> tuple[S, Positions]:
        """Returns the members that the surest attack scores highest, and how many non-members score as high as each."""
        scores = self.outcome.attacks[self.surest]
        top = np.argsort(-scores.members, kind="stable")[:MOST_SHOWN]
        return self.members.take(top), (scores.others >= scores.members[top, None]).sum(1)

    def findings(self, copied: bool, copies: str, details: Figures) -> Findings:
        """Builds the findings. `copied` is a leak that needed no attack, and `copies` the headline's words on it."""
        files, outcome, noun, delta = self.files, self.outcome, self.noun, self.delta
        error = 0.05 / len(outcome.tried)
        return Findings(
            audit="synthetic",
            leak_found=outcome.leaks or copied,
            headline=self._headline() + copies,
            attacker_knows=[
                f"the {counted(len(files.synthetic), f'synthetic {noun}')}, and nothing about how they were made",
                f"{counted(len(self.members) + len(self.game.others), f'real {noun}')}, "
                "but not which of them the generator learnt from",
                f"{counted(len(self.reference), f'other {noun}')} from the same population"
                + ("" if files.reference else ", set aside from the holdout"),
            ],
            attacks=self.attacks,
            baseline={"auc": 0.5},
            must_leak=self.must_leak,
            must_not_leak=self.must_not_leak,
            details={
                "attacks_succeed": outcome.leaks,
                "best": max(self.attacks, key=lambda name: self.attacks[name]["auc"]),
                "surest": self.surest,
                "rows": {"synthetic": len(files.synthetic), "train": len(files.train), "holdout": len(files.holdout)},
                "members": len(self.members),
                "non_members": len(self.game.others),
                "reference": len(self.reference),
                "gen_lra_by_k": {k: each.figures(delta, RATES) for k, each in outcome.gen_lra.items()},
                "epsilon_lower_bound": max(one.least_epsilon(delta, error) for one in outcome.tried),
                "delta": delta,
                **details,
                "notes": files.notes,
            },
        )

    def page(self) -> dict[str, Any]:
        """Returns the template variables that the reports of tables and of images share."""
        curves = {NAMES[name]: each for name, each in self.outcome.attacks.items()}
        return {"noun": self.noun, "names": NAMES, "roc": charts.roc(curves, None, None)}

    def _headline(self) -> str:
        attacks = self.attacks.values()
        headline = (
            f"Given one {self.noun} that the generator learnt from and one that it did not, the best attack picks the "
            f"right one {max(each['auc'] for each in attacks):.0%} of the time. Guessing gets 50%."
        )
        sure = max((one["tpr_at_fpr"]["0"] for one in attacks if one["epsilon_lower_bound"] > LEAST_EPSILON), default=0)
        if sure >= 0.001:
            headline += f" One attack singles out {sure:.1%} of the training {self.noun}s without a wrong accusation."
        return headline
