"""`tabir audit synthetic`: measures a synthetic table against the real rows, attacks it, and gives a verdict."""

import logging
from dataclasses import replace

import numpy as np

from tabir_audit import charts
from tabir_audit.findings import Audit, Figures, Findings, counted
from tabir_audit.rates import LEAST_EPSILON, LOW_RATES, Separation
from tabir_audit.synthetic import closeness, pictures
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.fidelity import fidelity
from tabir_audit.synthetic.game import Game
from tabir_audit.synthetic.geometry import nearest
from tabir_audit.synthetic.tables import Table, Tables
from tabir_audit.synthetic.utility import utility

log = logging.getLogger(__name__)

NAMES = {
    "gen_lra": "Gen-LRA",
    "domias": "DOMIAS",
    "dcr": "DCR",
    "dcr_difference": "DCR difference",
    "dpi": "DPI",
    "classifier": "Classifier",
}
RATES = (0.0, *LOW_RATES)
# Gen-LRA's time grows with the reference rows times the targets.
MOST_REFERENCE, MOST_COPIED, MOST_SHOWN = 4_000, 500, 10


def audit_synthetic(tables: Tables, targets: int, delta: float) -> Audit:
    """At most `targets` members are attacked, and as many non-members."""
    usefulness = utility(tables, tables.label) if tables.label else None  # first, since it may refuse the label
    likeness, distances = fidelity(tables), closeness.distances(tables)

    if tables.reference:
        reference, others = tables.reference.head(MOST_REFERENCE), tables.holdout
    else:
        reference, others = tables.holdout.split(min(MOST_REFERENCE, len(tables.holdout) // 2))
    members = tables.train.head(targets)
    game = Game(others.head(targets), reference, tables.is_category, other_tests=1 + len(tables.texts))
    log.info("Attacking %d training rows and %d holdout rows.", len(members), len(game.others))
    outcome = game.play(members, tables.synthetic)
    log.info("Attacking the two controls.")
    must_leak = replace(game, others=others.head(MOST_COPIED)).must_leak(members.head(MOST_COPIED))
    must_not_leak = game.must_not_leak(tables.train, targets)

    attacks = {name: each.figures(delta, RATES) for name, each in outcome.attacks.items()}
    attacks["gen_lra"]["k"] = outcome.best_k
    best = max(attacks, key=lambda name: attacks[name]["auc"])
    surest = max(attacks, key=lambda name: (attacks[name]["epsilon_lower_bound"], attacks[name]["auc"]))
    copies, echoes = closeness.copies(tables, outcome.tests), closeness.echoes(tables, outcome.tests)
    echoed = {name: each["train_rows"] for name, each in echoes.items() if each["beyond_chance"]}
    exposed, exhibit = _most_exposed(tables, members, reference, outcome.attacks[surest])
    findings = Findings(
        audit="synthetic",
        # Ids do not count, since two tables that number their rows alike share them innocently.
        leak_found=outcome.leaks or copies["beyond_chance"] or any(name in echoed for name in tables.texts),
        headline=_headline(list(attacks.values()), copies, echoed),
        attacker_knows=[
            f"the {counted(len(tables.synthetic), 'synthetic row')}, and nothing about how they were made",
            f"{counted(len(members) + len(game.others), 'real row')}, but not which of them the generator learnt from",
            f"{counted(len(reference), 'other row')} from the same population"
            + ("" if tables.reference else ", set aside from the holdout"),
        ],
        attacks=attacks,
        baseline={"auc": 0.5},
        must_leak=must_leak,
        must_not_leak=must_not_leak,
        details={
            "attacks_succeed": outcome.leaks,
            "best": best,
            "surest": surest,
            "rows": {"synthetic": len(tables.synthetic), "train": len(tables.train), "holdout": len(tables.holdout)},
            "members": len(members),
            "non_members": len(game.others),
            "reference": len(reference),
            "gen_lra_by_k": {k: each.figures(delta, RATES) for k, each in outcome.gen_lra.items()},
            "epsilon_lower_bound": max(each.least_epsilon(delta, 0.05 / len(outcome.tried)) for each in outcome.tried),
            "delta": delta,
            "most_exposed": exposed,
            "copies": copies,
            "echoes": echoes,
            "closest_record": closeness.summarise(distances),
            "fidelity": likeness,
            "utility": usefulness,
            "notes": tables.notes,
        },
    )
    page = {
        "names": NAMES,
        "roc": charts.roc({NAMES[name]: each for name, each in outcome.attacks.items()}, None, None),
        "closeness": pictures.closeness(distances),
        "histograms": pictures.histograms(tables),
        "differences": pictures.differences(list(tables.schema.columns), likeness["pairs"]),
        "exhibit": exhibit,
    }
    return Audit(findings, page)


def _headline(attacks: list[Figures], copies: Figures, echoed: dict[str, int]) -> str:
    auc = max(each["auc"] for each in attacks)
    headline = (
        "Given one row that the generator learnt from and one that it did not, the best attack picks the right one "
        f"{auc:.0%} of the time. Guessing gets 50%."
    )
    sure = max((each["tpr_at_fpr"]["0"] for each in attacks if each["epsilon_lower_bound"] > LEAST_EPSILON), default=0)
    if sure >= 0.001:
        headline += f" One attack singles out {sure:.1%} of the training rows without a wrong accusation."
    if copies["beyond_chance"] or (copies["train_rows"] and not copies["holdout_rows"]):
        headline += f" The table holds exact copies of {counted(copies['train_rows'], 'training row')}."
    for name, count in echoed.items():
        headline += f" Its column {name!r} repeats the values of {counted(count, 'training row')}."
    return headline


def _most_exposed(
    tables: Tables, members: Table, reference: Table, surest: Separation
) -> tuple[list[Figures], list[tuple[list[str], list[str], list[bool]]]]:
    """Their rows in the files; and for the page, their cells, the closest synthetic row's, and which are equal."""
    top, synthetic = np.argsort(-surest.members, kind="stable")[:MOST_SHOWN], tables.synthetic
    encode, real = Encoding(synthetic.values, reference.values, tables.is_category), members.take(top)
    made = synthetic.take(nearest(encode(real.values), encode(synthetic.values), 1).positions[:, 0])
    exposed = [
        {"row": int(row), "closest_synthetic_row": int(closest), "non_members_as_high": int((surest.others >= s).sum())}
        for row, closest, s in zip(real.cells.index, made.cells.index, surest.members[top], strict=True)
    ]
    cells = (table.cells[list(tables.schema.columns)].to_numpy().tolist() for table in (real, made))
    return exposed, list(zip(*cells, np.isclose(real.values, made.values, 0, 0, equal_nan=True).tolist(), strict=True))
