"""Planned training on tables, with nothing set but the data, the sites and the budget.

    python -m benchmarks.planned TABLE.csv:LABEL ... [--epsilon 3] [--sites 4] [--mode local] [--runs 5]

A quarter of each table is kept for testing. `init` drafts the job from the rest, which is split among the sites. The
reference is scikit-learn's gradient boosting on the pooled rows, with no privacy.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn import ensemble, metrics
from sklearn.linear_model import LogisticRegression

from tabir.api import simulate
from tabir.commands.predict import predict
from tabir_core.job.job import Job


def score(truth: pd.Series, predicted: pd.DataFrame, classes: list[str]) -> dict[str, float]:
    """Returns R squared for a number, accuracy for many classes, and AUC and the calibration slope for two."""
    if not classes:
        return {"R squared": metrics.r2_score(truth, predicted[truth.name].astype(float))}
    if len(classes) > 2:
        return {"accuracy": metrics.accuracy_score(truth.astype(str), predicted[truth.name].astype(str))}
    is_second = truth.astype(str) == classes[1]
    chances = predicted[f"probability_{classes[1]}"].astype(float).clip(1e-9, 1 - 1e-9).to_numpy()
    slope = LogisticRegression(C=1e6).fit(logit(chances)[:, None], is_second).coef_[0, 0]
    return {"AUC": metrics.roc_auc_score(is_second, chances), "slope": slope}


def without_privacy(train: pd.DataFrame, test: pd.DataFrame, label: str, classes: list[str]) -> float:
    inputs = pd.get_dummies(pd.concat([train, test]).drop(columns=label)).to_numpy(float)
    kind = ensemble.HistGradientBoostingClassifier if classes else ensemble.HistGradientBoostingRegressor
    model = kind(random_state=0, early_stopping=True)
    model.fit(inputs[: len(train)], train[label].astype(str) if classes else train[label])
    predicted = pd.DataFrame({label: model.predict(inputs[len(train) :])})
    if classes:
        predicted[[f"probability_{name}" for name in model.classes_]] = model.predict_proba(inputs[len(train) :])
    return next(iter(score(test[label], predicted, classes).values()))


def measure(path: Path, label: str, options: argparse.Namespace, folder: Path) -> str:
    table = pd.read_csv(path).dropna(subset=[label]).sample(frac=1, random_state=0)
    test, train = table[: len(table) // 4], table[len(table) // 4 :]
    train.to_csv(data := folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    draft = ["init", str(folder), "--data", str(data), "--label", label, "--sites", str(options.sites)]
    subprocess.run([sys.executable, "-m", "tabir", *draft], check=True, capture_output=True)
    schema = folder / "schema.toml"
    schema.write_text(schema.read_text().replace("reviewed = false", ""))
    column = Job.load(folder / "job.toml").schema.columns[label]  # type: ignore[union-attr]
    classes = column.categories if column.type == "category" else []

    found = []
    for number in range(options.runs):
        run, began = folder / f"run-{number}", time.monotonic()
        budget = {"privacy.epsilon": options.epsilon, "privacy.mode": options.mode}
        simulate(folder / "job.toml", data, overrides=budget, out=run)
        seconds = time.monotonic() - began
        header, *rows = predict(run, None, folder / "test.csv", "cpu")
        found.append(score(test[label], pd.DataFrame(rows, columns=header), classes) | {"seconds": seconds})
    runs = pd.DataFrame(found)
    figures = "  ".join(f"{name} {runs[name].mean():.4g} ({np.ptp(runs[name]):.2g})" for name in runs)
    return (
        f"{path.stem:16} {len(train):6,} rows  {figures}  no privacy {without_privacy(train, test, label, classes):.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="TABLE.csv:LABEL")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--mode", default="local")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print("Each figure is the mean of the runs, with their range in brackets.")
    for path, _, label in (table.rpartition(":") for table in options.tables):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(path), label, options, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
