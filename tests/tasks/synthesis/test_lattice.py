"""Values near a step are not taken for it, and values on one are."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import torch

from tabir_core.data.schema import Schema
from tabir_tasks.synthesis.conditions import parse
from tabir_tasks.synthesis.ctgan.training import train
from tabir_tasks.synthesis.lattice import DAY, lattices_of


def schema_of(**columns):
    return Schema.model_validate({"columns": columns})


@pytest.mark.parametrize(
    ("column", "step"),
    [
        ({"type": "number", "min": 0.0001, "max": 9.9999}, 1.0),
        ({"type": "datetime", "min": datetime(2001, 1, 1, 0, 0, 7), "max": datetime(2001, 2, 1, 23, 59, 59)}, DAY),
    ],
)
def test_the_first_and_last_values_are_within_bounds_that_lie_just_off_a_step(column, step):
    lattice = replace(lattices_of(schema_of(x=column))[0], step=step)
    (low, high), (first, last) = lattice.column.bounds, lattice.values(np.array([lattice.first, lattice.last]))

    assert first - step < low <= first and last <= high < last + step


@pytest.mark.parametrize("step", [1.0, 0.1, 1e-12])
def test_a_condition_holds_where_the_written_values_meet_it(step):
    schema = schema_of(x={"type": "number", "min": 0, "max": 99})
    lattice = replace(lattices_of(schema)[0], step=step)
    for value in (0.0004, 2.9999, *(np.arange(990) / 10).tolist()[::7]):
        positions = np.clip(round(value / step) + np.arange(-1.0, 2), 0, lattice.last)
        for sign, compare in {"=": np.equal, ">=": np.greater_equal, "<=": np.less_equal}.items():
            holds = parse(f"x{sign}{value}", schema, [lattice]).holds(positions)
            assert holds.tolist() == compare(lattice.values(positions), value).tolist(), (sign, value)


def test_ctgan_keeps_an_empty_column_of_categories_empty():
    schema = schema_of(x={"type": "integer", "min": 0, "max": 99}, ward={"type": "category", "values": ["a", "b"]})
    values = np.column_stack([np.arange(50.0), np.full(50, np.nan)])

    assert np.isnan(next(train(schema, values, torch.device("cpu"), steps=1).sample(20))[:, 1]).all()
