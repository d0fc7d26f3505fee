"""Attribute inference: guesses a hidden column as the value that best explains the rest of the row and its label."""

import math
from dataclasses import dataclass

import torch
from scipy import stats
from torch import Tensor

from tabir_audit.findings import Audit, Control, Figures, Findings
from tabir_audit.queries import ask
from tabir_audit.rates import FALSE_ALARMS, share_interval
from tabir_audit.spaces.table import Table
from tabir_core.data.records import Batch, Records, TensorRecords
from tabir_core.data.schema import column_key
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner
from tabir_simulation.subject import Subject, defences_of

MOST_ROWS, MOST_VALUES, BANDS = 20_000, 50, 4
LEAST_GAIN = 0.02


@dataclass(frozen=True)
class Choices:
    """The values that the attacker tries for one column, and how common each is. Numbers come in bands."""

    values: Tensor
    shares: Tensor
    is_category: bool

    @classmethod
    def of(cls, column: Tensor, *, is_category: bool) -> "Choices":
        """Takes a column's commonest categories, or a number from each quantile band, and NaN if it has gaps."""
        known = column[~column.isnan()]
        if is_category or not len(known):
            values, counts = known.unique(return_counts=True)
            values = values[counts.argsort(descending=True)[:MOST_VALUES]]
        else:
            values = known.quantile((torch.arange(BANDS).double() + 0.5) / BANDS, interpolation="nearest").unique()
        values = torch.cat([values, column[column.isnan()][:1]])
        which = cls(values, values, is_category).which(column)
        return cls(values, which[which >= 0].bincount(minlength=len(values)) / len(column), is_category)

    def which(self, column: Tensor) -> Tensor:
        """Returns the position of the nearest of `values` to each cell, or -1 for a category that is none of them."""
        apart = (column[:, None] - self.values).abs().nan_to_num(math.inf)
        least, nearest = apart.masked_fill(column[:, None].isnan() & self.values.isnan(), 0).min(1)
        return torch.where(least <= (0 if self.is_category else 1e300), nearest, -1)


def likelihoods(learner: Learner, table: Table, rows: Batch, column: int, choices: Choices) -> Tensor:
    """Returns the log likelihood of each row's label, with each of `choices` in the hidden column."""
    known = table.values(rows.inputs)
    losses = []
    for value in choices.values:
        known[:, column] = value
        losses.append(torch.from_numpy(ask(learner, TensorRecords(table.encode(known), rows.targets)).losses))
    stacked = torch.stack(losses, 1)
    # A squared error is a normal likelihood, whose variance is the model's own typical error.
    return -stacked / (2 * (stacked @ choices.shares.double()).mean() if rows.targets.is_floating_point() else 1)


def audit_columns(
    subject: Subject, table: Table, truth: Records, non_members: Records | None, columns: list[str]
) -> Audit:
    """Attacks each of `columns`, or every column if none is named, and compares that with guessing the commonest."""
    names = _chosen(table, columns)
    rows = _sample(truth)
    strangers = _sample(non_members) if non_members else None
    attacks, memorising, shuffled = (dict[str, Figures]() for _ in range(3))
    for name in names:
        at = list(table.columns).index(name)
        hidden = table.values(rows.inputs)[:, at]
        choices = Choices.of(hidden, is_category=table.columns[name].type == "category")
        true = choices.which(hidden)
        seen = likelihoods(subject.learner, table, rows, at, choices)
        attacks[name] = _score(seen, choices, true)
        memorising[name] = _score(-100.0 * (true[:, None] != torch.arange(seen.shape[1])), choices, true)
        shuffled[name] = _score(seen[torch.randperm(len(seen))], choices, true)
        if strangers:
            theirs = choices.which(table.values(strangers.inputs)[:, at])
            found = _score(likelihoods(subject.learner, table, strangers, at, choices), choices, theirs)
            attacks[name]["gain_on_non_members"] = found["gain"]

    def leaking(found: dict[str, Figures]) -> list[str]:
        level = FALSE_ALARMS / len(found)
        return [name for name, own in found.items() if own["gain"] >= LEAST_GAIN and own["p_value"] < level]

    def control(case: str, found: dict[str, Figures]) -> Control:
        return Control(case=case, leaked=bool(leaking(found)), figures=found)

    worst = max(leaking(attacks) or attacks, key=lambda name: attacks[name]["gain"])
    findings = Findings(
        audit="model-inversion",
        leak_found=bool(leaking(attacks)),
        headline=f"The model helps most in guessing a person's hidden {worst}: that is right for "
        f"{attacks[worst]['accuracy']:.0%} of the rows with it, and {attacks[worst]['baseline']:.0%} without.",
        attacker_knows=[
            "the final model",
            "all of a row but one column, with its label",
            "how common each of that column's values is",
        ],
        attacks=attacks,
        baseline={name: own["baseline"] for name, own in attacks.items()},
        must_leak=control("a stand-in model that knows the rows by heart", memorising),
        must_not_leak=control("the model's answers about the wrong rows", shuffled),
        details={"rows": len(rows), "leaking": leaking(attacks)},
    )
    return Audit(findings, {"exhibit": None, "defences": defences_of(subject.job.settings), "bands": BANDS})


def _score(log_likelihoods: Tensor, choices: Choices, true: Tensor) -> Figures:
    """Compares the attack with always guessing the commonest value, by McNemar's exact test."""
    attack = (log_likelihoods + choices.shares.log()).argmax(1) == true
    baseline = choices.shares.argmax() == true
    wins, defeats = int((attack & ~baseline).sum()), int((baseline & ~attack).sum())
    return {
        "accuracy": float(attack.double().mean()),
        "accuracy_interval": share_interval(int(attack.sum()), len(true)),
        "baseline": float(baseline.double().mean()),
        "gain": (wins - defeats) / len(true),
        "p_value": float(stats.binom.sf(wins - 1, wins + defeats, 0.5)),
    }


def _sample(records: Records) -> Batch:
    return records.take(torch.randperm(len(records))[:MOST_ROWS])


def _chosen(table: Table, columns: list[str]) -> list[str]:
    known = {column_key(name): name for name in table.columns}
    if unknown := [name for name in columns if column_key(name) not in known]:
        raise InputError(f"--column {unknown[0]} is not one of the model's inputs: {', '.join(table.columns):.400}.")
    return [*dict.fromkeys(known[column_key(name)] for name in columns)] or list(table.columns)
