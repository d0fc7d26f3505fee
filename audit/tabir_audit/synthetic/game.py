"""The membership game: hands the attacks members and non-members mixed, and scores what comes back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from tabir_audit.findings import Control
from tabir_audit.rates import Scores, Separation
from tabir_audit.samples import S
from tabir_audit.synthetic.attacks import View, gen_lra_by_k
from tabir_audit.synthetic.files import FEWEST


@dataclass(frozen=True)
class Outcome:
    """The attacks' scores in one game.

    Attributes:
        gen_lra: Gen-LRA's scores, by its number of neighbours k.
        rivals: The other attacks' scores, by name.
        other_tests: How many tests the verdict rests on besides these.
    """

    gen_lra: dict[int, Separation]
    rivals: dict[str, Separation]
    other_tests: int = 0

    @property
    def tried(self) -> list[Separation]:
        return [*self.gen_lra.values(), *self.rivals.values()]

    @property
    def best_k(self) -> int:
        return max(self.gen_lra, key=lambda k: self.gen_lra[k].auc()[0])

    @property
    def attacks(self) -> dict[str, Separation]:
        """Each attack's scores, with Gen-LRA at its best k."""
        return {"gen_lra": self.gen_lra[self.best_k]} | self.rivals

    @property
    def tests(self) -> int:
        """The number of tests behind the verdict. Each k is one more chance of a false alarm."""
        return len(self.tried) + self.other_tests

    @property
    def leaks(self) -> bool:
        return any(each.leaks(self.tests) for each in self.tried)


@dataclass(frozen=True)
class Game(Generic[S]):
    """A membership inference game against fixed non-members.

    Attributes:
        others: The non-members.
        reference: The attacker's own real records.
        view: Builds the attacker's view from the values of the targets, the synthetic records and the reference.
    """

    others: S
    reference: S
    view: Callable[..., View]
    other_tests: int = 0

    def play(self, members: S, synthetic: S) -> Outcome:
        """Runs every attack on the members and the non-members together.

        The targets are sorted, which hides which are members. Equal ones get one score, whatever the rounding.
        """
        _, first, which = np.unique(np.hstack([members.keys, self.others.keys]), return_index=True, return_inverse=True)
        targets = np.vstack([members.values, self.others.values])[first]
        view = self.view(targets, synthetic.values, self.reference.values)

        def scored(scores: Scores) -> Separation:
            return Separation(*np.split(scores[which], [len(members)]))

        return Outcome(
            {k: scored(scores) for k, scores in gen_lra_by_k(view).items()},
            {name: scored(scores) for name, scores in view.rivals().items()},
            self.other_tests,
        )

    def must_leak(self, members: S) -> Control:
        """Attacks copies of half the members. If records are too few to catch this, finding nothing shows nothing."""
        return _control("copies of half of the members", self.play(members, members.head(len(members) // 2)))

    def must_not_leak(self, train: S, most: int) -> Control:
        """Attacks other training records in place of a perfect generator. This also exposes a holdout unlike them."""
        members, rest = train.head(2 * most).split(min(most, len(train) // 2))
        # A rare record that stands twice in the file is one record, and the stand-in must not hold it.
        is_twin = (rest.found_in(members) | rest.found_in(self.others)) & ~rest.found_in(self.reference)
        stand_in = rest.where(~is_twin) if (~is_twin).sum() >= FEWEST else rest
        return _control(f"other real {train.noun}s, which owe nothing to the members", self.play(members, stand_in))


def _control(case: str, outcome: Outcome) -> Control:
    figures = {name: {"auc": each.auc()[0]} for name, each in outcome.attacks.items()}
    return Control(case=case, leaked=outcome.leaks, figures=figures)
