"""Train on synthetic rows and test on real ones, beside training on real ones."""

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

from tabir_audit.findings import Figures
from tabir_audit.samples import Floats
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.tables import Table, Tables
from tabir_core.errors import InputError

MOST_CLASSES, MOST_ROWS = 100, 100_000


def utility(tables: Tables, label: str) -> Figures:
    names = list(tables.schema.columns)
    if len(names) == 1:
        raise InputError(f"--label {label!r} leaves no column to learn from. Leave the option out.")
    at = names.index(label)

    def labelled(table: Table) -> tuple[Floats, Floats]:
        rows = table.values[~np.isnan(table.values[:, at])][:MOST_ROWS]
        return np.delete(rows, at, axis=1), rows[:, at]

    real, made, test = labelled(tables.train), labelled(tables.synthetic), labelled(tables.holdout)
    for table, (_, answers) in ((tables.train, real), (tables.holdout, test)):
        if len(np.unique(answers)) < 2:
            raise InputError(f"{table.path} has fewer than two values of {label!r}. Choose another --label.")
    classes, flags = np.unique(real[1]), tables.is_category
    is_class = flags.pop(at)
    if is_class and len(classes) > MOST_CLASSES:
        raise InputError(f"{label!r} has {len(classes):,} categories. Choose a --label with at most {MOST_CLASSES}.")
    encode, score = Encoding(real[0], real[0], flags), _classify if is_class else _regress
    if is_class:  # a class that no training row has is never right, so one name does for them all
        made = made[0], np.where(np.isin(made[1], classes), made[1], -1)
    questions = encode(test[0])
    return {
        "label": label,
        "synthetic": score(encode(made[0]), made[1], questions, test[1], learn=True) if len(made[1]) else None,
        "real": score(encode(real[0]), real[1], questions, test[1], learn=True),
        "guessing": score(real[0], real[1], questions, test[1], learn=False),
    }


def _classify(x: Floats, y: Floats, questions: Floats, answers: Floats, *, learn: bool) -> Figures:
    # Early stopping would refuse a class of one row.
    model = HistGradientBoostingClassifier(early_stopping=False, l2_regularization=1, random_state=0)
    model = (model if learn and np.ptp(y) else DummyClassifier()).fit(x, y)
    chances = dict(zip(model.classes_, model.predict_proba(questions).T, strict=True))
    aucs = [roc_auc_score(answers == each, chances[each]) if each in chances else 0.5 for each in np.unique(answers)]
    return {"auc": float(np.mean(aucs)), "accuracy": float((model.predict(questions) == answers).mean())}


def _regress(x: Floats, y: Floats, questions: Floats, answers: Floats, *, learn: bool) -> Figures:
    model = HistGradientBoostingRegressor(early_stopping=False, random_state=0) if learn else DummyRegressor()
    guesses = model.fit(x, y).predict(questions)
    return {"r2": float(r2_score(answers, guesses)), "mean_error": float(mean_absolute_error(answers, guesses))}
