"""The membership game: hands the attacks members and non-members mixed, and scores what comes back."""

from dataclasses import dataclass

import numpy as np

from tabir_audit.findings import Control
from tabir_audit.rates import Scores, Separation
from tabir_audit.synthetic.attacks import RIVALS, View, gen_lra_by_k
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.tables import FEWEST_ROWS, Table


@dataclass(frozen=True)
class Outcome:
    gen_lra: dict[int, Separation]
    rivals: dict[str, Separation]
    # Tests that the verdict rests on besides these.
    other_tests: int = 0

    @property
    def tried(self) -> list[Separation]:
        return [*self.gen_lra.values(), *self.rivals.values()]

    @property
    def best_k(self) -> int:
        return max(self.gen_lra, key=lambda k: self.gen_lra[k].auc()[0])

    @property
    def attacks(self) -> dict[str, Separation]:
        return {"gen_lra": self.gen_lra[self.best_k]} | self.rivals

    @property
    def tests(self) -> int:
        """Each k is one more chance of a false alarm."""
        return len(self.tried) + self.other_tests

    @property
    def leaks(self) -> bool:
        return any(each.leaks(self.tests) for each in self.tried)


@dataclass(frozen=True)
class Game:
    others: Table
    reference: Table
    is_category: list[bool]
    other_tests: int = 0

    def play(self, members: Table, synthetic: Table) -> Outcome:
        encode = Encoding(synthetic.values, self.reference.values, self.is_category)
        # Sorting hides which targets are members, and equal ones get one score, whatever the rounding.
        targets, which = np.unique(encode(np.vstack([members.values, self.others.values])), return_inverse=True, axis=0)
        view = View(targets, encode(synthetic.values), encode(self.reference.values))

        def scored(scores: Scores) -> Separation:
            return Separation(*np.split(scores[which.ravel()], [len(members)]))

        return Outcome(
            {k: scored(scores) for k, scores in gen_lra_by_k(view).items()},
            {name: scored(attack(view)) for name, attack in RIVALS.items()},
            self.other_tests,
        )

    def must_leak(self, members: Table) -> Control:
        """With too few rows to catch even this, finding nothing shows nothing."""
        return _control("a table that copies half of the members", self.play(members, members.head(len(members) // 2)))

    def must_not_leak(self, train: Table, most: int) -> Control:
        """Other training rows stand in for a perfect generator, which also exposes a holdout that is unlike them."""
        members, rest = train.split(min(most, len(train) // 2))
        rest = rest.head(most)
        # A rare row that stands twice in the file is one record, and the stand-in must not hold it.
        is_twin = (rest.found_in(members) | rest.found_in(self.others)) & ~rest.found_in(self.reference)
        stand_in = rest.take(np.flatnonzero(~is_twin)) if (~is_twin).sum() >= FEWEST_ROWS else rest
        return _control("a table of other real rows, made without the members", self.play(members, stand_in))


def _control(case: str, outcome: Outcome) -> Control:
    figures = {name: {"auc": each.auc()[0]} for name, each in outcome.attacks.items()}
    return Control(case=case, leaked=outcome.leaks, figures=figures)
