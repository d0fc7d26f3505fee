"""The method's parts, each against something that shares no code with it."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from tabir_core.data.schema import Schema
from tabir_ingest.encode_table import read_rows
from tabir_tasks.synthesis.lattice import Lattice, lattices_of
from tabir_tasks.synthesis.marginals.chain import Bins, Chain
from tabir_tasks.synthesis.marginals.histograms import project
from tabir_tasks.synthesis.marginals.queries import LEVELS, Answer, Plan, Query, Questions, Room
from tabir_tasks.synthesis.writing import write_table

COLUMNS = {
    "id": {"type": "id"},
    "count": {"type": "integer", "min": -5, "max": 10**12},
    "price": {"type": "number", "min": -1, "max": 5000, "decimals": 2},
    "tiny": {"type": "number", "min": 0, "max": 1e-6},
    "code": {"type": "category", "values": ["007", "7", "NA", 'a, "b"\tc', "é"]},
    "day": {"type": "datetime", "min": "1850-01-01", "max": "2030-01-01", "format": "%d/%m/%Y"},
    "moment": {"type": "datetime", "min": "2020-01-01T00:00:00", "max": "2021-01-01T00:00:00"},
}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".XLSX"])
def test_a_written_table_reads_back_to_the_same_values(tmp_path, suffix):
    schema, rng, path = Schema.model_validate({"columns": COLUMNS}), np.random.default_rng(0), tmp_path / f"t{suffix}"
    lattices = [Lattice(e.name, e.column, 86400.0) if e.name == "day" else e for e in lattices_of(schema)]
    drawn = (np.r_[each.first, each.last, each.gap, rng.integers(each.first, each.gap, 60)] for each in lattices)
    values = np.column_stack([each.values(own.astype(float)) for each, own in zip(lattices, drawn, strict=True)])
    write_table(path, schema, lattices, np.array_split(values, 3), len(values))
    found = read_rows(path, schema, check_ids=True)
    np.testing.assert_allclose(np.column_stack(list(found.values.values())), values, rtol=1e-14)


def test_a_formula_stays_text(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd"]
    schema = Schema.model_validate({"columns": {"=name": {"type": "category", "values": [*formulas, "-4"]}}})
    for name in ("t.csv", "t.tsv", "t.xlsx", "t.parquet"):
        write_table(tmp_path / name, schema, lattices_of(schema), [np.arange(5.0)[:, None]], 5)
    for name in ("t.csv", "t.tsv"):
        assert (tmp_path / name).read_text().split() == [*(f"'{text}" for text in ["=name", *formulas]), "-4"]
    assert {cell.data_type for (cell,) in openpyxl.load_workbook(tmp_path / "t.xlsx").active} == {"s"}
    for name in ("t.xlsx", "t.parquet"):
        assert read_rows(tmp_path / name, schema).values["=name"].tolist() == [0, 1, 2, 3, 4]


def test_a_site_counts_what_pandas_counts():
    schema = Schema.model_validate({"columns": {name: {"type": "integer", "min": 0, "max": 9} for name in "ab"}})
    rows = np.random.default_rng(0).choice([*range(10), np.nan], (2, 500))
    room = Room.of(lattices := lattices_of(schema))
    cuts, groups = (
        [np.array([2.5, 6.5, 1e300])] * 2,
        [np.tile(own, (LEVELS, 1)) for own in ([0, 1, 2, 3], [0, 1, 0, 2])],
    )
    questions = Questions(
        Plan(cuts, groups, {Query(0, 1, 1): 0.75, Query(2, 0, 1): 0.25}).tensors(room), lattices, room
    )
    answers = questions.read(questions.count(rows, np.ones(500)).numpy(), 1.0, 500)
    a, b = (pd.cut(np.nan_to_num(own, nan=99), [-1, 2, 6, 9, 99], labels=False) for own in rows)
    expected = pd.crosstab(a, np.array([0, 1, 0, 2])[b], normalize=True)
    np.testing.assert_allclose(answers[Query(2, 0, 1)].table, expected.to_numpy().ravel())
    assert answers[Query(2, 0, 1)].variance == pytest.approx(4 / 500**2)


def test_projection_is_the_nearest_distribution():
    noisy = np.random.default_rng(0).normal(0.1, 0.3, 12)
    total = {"type": "eq", "fun": lambda x: x.sum() - 1}
    best = optimize.minimize(lambda x: ((x - noisy) ** 2).sum(), np.zeros(12), bounds=[(0, 1)] * 12, constraints=total)
    np.testing.assert_allclose(project(noisy, 1.0), best.x, atol=1e-3)


def test_from_exact_tables_the_chain_finds_the_regression_on_the_records():
    rng = np.random.default_rng(0)
    a = rng.integers(3, size=20_000)
    b = np.where(rng.random(len(a)) < 0.4, a, rng.integers(3, size=len(a)))
    c = (rng.random(len(a)) < 0.1 + 0.2 * a * (b > 0)).astype(int)
    rows, sizes = [a, b, c], [3, 3, 2]
    columns = [
        Bins(np.bincount(own) / len(a), np.full(size, 1e-12), np.tile(np.arange(size), (LEVELS, 1)), is_ordered=False)
        for own, size in zip(rows, sizes, strict=True)
    ]
    tables = {(i, j): pd.crosstab(rows[i], rows[j], normalize=True).to_numpy() for i, j in ((0, 1), (0, 2), (1, 2))}
    chain = Chain.fitted(columns, {Query(0, *at): Answer(t.ravel(), 1e-12) for at, t in tables.items()}, 40_000, rng)
    inputs = np.c_[np.eye(3)[a], np.eye(3)[b]]
    expected = LogisticRegression(C=1e6).fit(inputs, c).predict_proba(inputs[:100])
    np.testing.assert_allclose(chain.probabilities(torch.tensor(np.array(rows).T[:100]).int(), 2), expected, atol=0.015)
