"""`tabir audit synthetic`: measures a synthetic table against the real rows, attacks it, and gives a verdict."""

import numpy as np

from tabir_audit.findings import Audit, Figures, counted
from tabir_audit.samples import Floats
from tabir_audit.synthetic import closeness, pictures
from tabir_audit.synthetic.attacks import View
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.fidelity import fidelity
from tabir_audit.synthetic.geometry import nearest
from tabir_audit.synthetic.tables import Table, Tables
from tabir_audit.synthetic.trial import Trial
from tabir_audit.synthetic.utility import utility


def audit_synthetic(tables: Tables, targets: int, delta: float) -> Audit:
    usefulness = utility(tables, tables.label) if tables.label else None  # first, since it may refuse the label
    likeness, distances = fidelity(tables), closeness.distances(tables)

    def view(targets: Floats, synthetic: Floats, reference: Floats) -> View:
        return View(*map(Encoding(synthetic, reference, tables.is_category), (targets, synthetic, reference)))

    trial = Trial(tables, view, targets, delta, other_tests=1 + len(tables.texts))
    copies, echoes = closeness.copies(tables, trial.outcome.tests), closeness.echoes(tables, trial.outcome.tests)
    echoed = {name: each["train_rows"] for name, each in echoes.items() if each["beyond_chance"]}
    exposed, exhibit = _most_exposed(tables, trial)
    findings = trial.findings(
        copies["beyond_chance"] or any(not echoes[name]["row_numbers"] for name in echoed),
        _in_words(copies, echoed),
        {
            "most_exposed": exposed,
            "copies": copies,
            "echoes": echoes,
            "closest_record": closeness.summarise(distances),
            "fidelity": likeness,
            "utility": usefulness,
        },
    )
    page = {
        "closeness": pictures.closeness(distances, "row"),
        "histograms": pictures.histograms(tables),
        "differences": pictures.differences(list(tables.schema.columns), likeness["pairs"]),
        "exhibit": exhibit,
    }
    return Audit(findings, trial.page() | page, template="synthetic-table")


def _in_words(copies: Figures, echoed: dict[str, int]) -> str:
    words = ""
    if closeness.worth_a_look(copies):
        words += f" The table holds exact copies of {counted(copies['train_rows'], 'training row')}."
    for name, count in echoed.items():
        words += f" Its column {name!r} repeats the values of {counted(count, 'training row')}."
    return words


def _most_exposed(
    tables: Tables, trial: Trial[Table]
) -> tuple[list[Figures], list[tuple[list[str], list[str], list[bool]]]]:
    """Their rows in the files; and for the page, their cells, the closest synthetic row's, and which are equal."""
    (real, as_high), synthetic = trial.most_exposed(), tables.synthetic
    encode = Encoding(synthetic.values, trial.reference.values, tables.is_category)
    made = synthetic.take(nearest(encode(real.values), encode(synthetic.values), 1).positions[:, 0])
    exposed = [
        {"row": int(row), "closest_synthetic_row": int(closest), "non_members_as_high": int(count)}
        for row, closest, count in zip(real.names, made.names, as_high, strict=True)
    ]
    cells = (table.cells[list(tables.schema.columns)].to_numpy().tolist() for table in (real, made))
    return exposed, list(zip(*cells, np.isclose(real.values, made.values, 0, 0, equal_nan=True).tolist(), strict=True))
