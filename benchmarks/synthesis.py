"""How good synthetic tables are, and what they cost.

usage: python -m benchmarks.synthesis DATA [CASE ...] [--runs N]

DATA holds adult/adult.data and adult.test (UCI), california_housing/housing.csv, titanic/train.csv (Kaggle) and
heart_disease/processed.*.data (UCI). Times are CPU seconds of the whole command, on one thread.
"""

import argparse
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score

from benchmarks.harness import TABIR, workspace
from tabir_core.data.schema import Schema
from tabir_core.job.toml import read_toml
from tabir_ingest.encode_table import read_rows

EXAMPLES = Path(__file__).parents[1] / "examples"
BINS = 16


def between(low: float, high: float, kind: str = "integer") -> dict[str, Any]:
    return {"type": kind, "min": low, "max": high}


def one_of(*values: object) -> dict[str, Any]:
    return {"type": "category", "values": list(values)}


HOUSING = {
    "longitude": between(-125, -114, "number"),
    "latitude": between(32, 42, "number"),
    "housing_median_age": between(0, 100),
    "total_rooms": between(0, 50_000),
    "total_bedrooms": between(0, 10_000),
    "population": between(0, 50_000),
    "households": between(0, 10_000),
    "median_income": between(0, 20, "number"),
    "median_house_value": between(0, 600_000),
    "ocean_proximity": one_of("<1H OCEAN", "INLAND", "ISLAND", "NEAR BAY", "NEAR OCEAN"),
}
TITANIC = {
    "PassengerId": {"type": "id"},
    "Survived": one_of(0, 1),
    "Pclass": one_of(1, 2, 3),
    "Name": {"type": "id"},
    "Sex": one_of("female", "male"),
    "Age": between(0, 100, "number"),
    "SibSp": between(0, 10),
    "Parch": between(0, 10),
    "Fare": between(0, 600, "number"),
    "Embarked": one_of("C", "Q", "S"),
}


@dataclass
class Table:
    """Real rows as cells, with those to score on apart. `sites` names each training row's site."""

    schema: dict[str, Any]
    label: str
    train: pd.DataFrame
    test: pd.DataFrame
    sites: np.ndarray | None = None

    def values(self, path: Path) -> pd.DataFrame:
        return pd.DataFrame(read_rows(path, Schema.model_validate(self.schema)).values)

    def write(self, folder: Path) -> None:
        (folder / "schema.toml").write_text(tomli_w.dumps(self.schema))
        self.train.to_csv(folder / "train.csv", index=False)
        self.test.to_csv(folder / "test.csv", index=False)

    def score(self, made: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
        """The mean total variation over all pairs of columns, and the AUC or R² on `test` of trees fitted to `made`."""
        columns = Schema.model_validate(self.schema).inputs()

        def binned(values: pd.DataFrame) -> np.ndarray:
            edges = {name: np.linspace(*c.bounds, BINS + 1)[1:-1] for name, c in columns.items() if not c.values}
            codes = [np.digitize(values[name], edges[name]) if name in edges else values[name] for name in columns]
            return np.where(values.isna().T, 0, np.add(codes, 1)).astype(int)

        real, fake = binned(train), binned(made)
        size = max(real.max(), fake.max()) + 1

        def distance(a: int, b: int) -> float:
            p, q = (np.bincount(rows[a] * size + rows[b], minlength=size**2) / rows.shape[1] for rows in (real, fake))
            return np.abs(p - q).sum() / 2

        made = made.dropna(subset=self.label)
        fit = made.drop(columns=self.label).dropna(axis=1, how="all")
        if columns[self.label].values:
            chances = HistGradientBoostingClassifier(random_state=0).fit(fit, made[self.label] == 1).predict_proba
            utility = roc_auc_score(test[self.label], chances(test[fit.columns])[:, -1])
        else:
            model = HistGradientBoostingRegressor(random_state=0).fit(fit, made[self.label])
            utility = r2_score(test[self.label], model.predict(test[fit.columns]))
        return np.mean([distance(*pair) for pair in combinations(range(len(columns)), 2)]), utility


def cells(path: Path, schema: dict[str, Any]) -> pd.DataFrame:
    names = None if schema.get("header", True) else list(schema["columns"])
    return pd.read_csv(path, names=names, dtype=str, comment="|", keep_default_na=False, skipinitialspace=True)


def held_out(schema: dict[str, Any], label: str, *paths: Path) -> Table:
    """A fifth of the rows. Each file is a site."""
    rows = pd.concat([cells(path, schema) for path in paths], keys=range(len(paths)))
    is_test = np.random.default_rng(0).permutation(len(rows)) % 5 == 0
    return Table(schema, label, rows[~is_test], rows[is_test], rows.index.get_level_values(0)[~is_test].to_numpy())


def adult(data: Path, times: int = 1) -> Table:
    """Its five sites are unequal, and differ in income and age: each such group is dealt by Dirichlet(0.5)."""
    schema, rng = read_toml(EXAMPLES / "adult/schema.toml"), np.random.default_rng(0)
    train, test = (cells(data / "adult" / name, schema) for name in ("adult.data", "adult.test"))
    train = pd.concat([train] * times)
    groups = 10 * (train.income == ">50K").to_numpy() + train.age.astype(int).to_numpy() // 20
    sites = (rng.dirichlet([0.5] * 5, 20).cumsum(1)[groups] < rng.random((len(train), 1))).sum(1)
    return Table(schema, "income", train, test, sites)


def housing(data: Path) -> Table:
    return held_out({"columns": HOUSING}, "median_house_value", data / "california_housing/housing.csv")


def titanic(data: Path) -> Table:
    return held_out({"columns": TITANIC}, "Survived", data / "titanic/train.csv")


def hospitals(data: Path) -> Table:
    files = sorted((data / "heart_disease").glob("processed.*.data"))
    return held_out(read_toml(EXAMPLES / "hospitals/schema.toml"), "disease", *files)


def wide(data: Path) -> Table:
    """100 generated columns on five hidden factors: half are numbers, and half have five categories."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(40_000, 5)) @ rng.normal(size=(5, 100)) / 2 + rng.normal(size=(40_000, 100))
    rows = pd.DataFrame(np.c_[signal[:, :50].round(2), np.digitize(signal[:, 50:], [-1.5, -0.5, 0.5, 1.5])])
    rows[99] = signal[:, 99] > 0
    kinds = [between(-10, 10, "number")] * 50 + [one_of(*range(5))] * 49 + [one_of(False, True)]
    rows.columns = [f"c{at}" for at in rows]
    return Table({"columns": dict(zip(rows, kinds, strict=True))}, "c99", rows[:32_000], rows[32_000:])


def alone(*options: object) -> Callable[[Table, Path], list[object]]:
    def command(table: Table, folder: Path) -> list[object]:
        out = folder / "run/synthetic.csv"
        return ["synthesize", folder / "train.csv", "--schema", folder / "schema.toml", *options, "--out", out]

    return command


def federated(mode: str, epsilon: float) -> Callable[[Table, Path], list[object]]:
    def command(table: Table, folder: Path) -> list[object]:
        files = []
        for site, rows in table.train.groupby(table.sites):
            rows.to_csv(folder / f"{site}.csv", index=False)
            files += ["--data", folder / f"{site}.csv"]
        job = read_toml(EXAMPLES / "adult/job.toml") | {"federation": {"sites": len(files) // 2}}
        job["privacy"] |= {"mode": mode, "epsilon": epsilon}
        (folder / "job.toml").write_text(tomli_w.dumps(job))
        return ["simulate", folder / "job.toml", *files, "--workers", 1, "--out", folder / "run"]

    return command


def private(epsilon: float, *options: object) -> Callable[[Table, Path], list[object]]:
    return alone("--epsilon", epsilon, "--delta", 1e-5, *options)


CTGAN = alone("--method", "ctgan", "--no-privacy", "--device", "cpu")
CASES = {
    "adult": (adult, private(1)),
    "adult-label": (adult, private(1, "--label", "income")),
    "adult-shared": (adult, federated("shared", 1)),
    "adult-local": (adult, federated("local", 1)),
    "adult-open": (adult, alone("--no-privacy")),
    "adult-ctgan": (adult, CTGAN),
    "housing": (housing, private(1)),
    "housing-ctgan": (housing, CTGAN),
    "titanic": (titanic, private(1)),
    "titanic-3": (titanic, private(3)),
    "titanic-ctgan": (titanic, CTGAN),
    "hospitals": (hospitals, federated("shared", 1)),
    "hospitals-3": (hospitals, federated("shared", 3)),
    "long": (partial(adult, times=10), alone("--epsilon", 1, "--delta", 1e-6)),
    "wide": (wide, private(1)),
}


def measure(arguments: list[object]) -> tuple[float, float]:
    """CPU seconds, and the peak of memory in MB."""
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TABIR, *map(str, arguments)], env=one_thread, text=True, **quiet) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(said)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def trials(table: Table, command: Callable[[Table, Path], list[object]], runs: int) -> Iterator[tuple[float, ...]]:
    for _ in range(runs):
        with workspace() as folder:
            table.write(folder)
            cost = measure(command(table, folder))
            made, train, test = (table.values(folder / f"{name}.csv") for name in ("run/synthetic", "train", "test"))
            yield (
                *table.score(made, train, test),
                *cost,
                *table.score(test, train, test)[:1],
                table.score(train, train, test)[1],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    for name in given.cases or CASES:
        load, command = CASES[name]
        found = np.array(list(trials(load(given.data), command, given.runs)))
        distance, utility, seconds, megabytes, of_test, of_real = found.mean(0)
        print(
            f"{name}: pair distance {distance:.3f} (held-out rows {of_test:.3f}), utility {utility:.3f} "
            f"({found[:, 1].min():.3f} to {found[:, 1].max():.3f}; real rows {of_real:.3f}), "
            f"{seconds:.0f} s, {megabytes:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
