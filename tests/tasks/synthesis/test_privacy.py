"""Whatever the marginals generator knows of the records, it paid for."""

import json

import numpy as np
import pytest
import torch

from support.accountant import independent_epsilon
from support.commands import tabir
from tabir.commands.synthesize import job_for
from tabir_core.data.schema import Schema
from tabir_core.errors import InputError, ProtocolError
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.tensor_files import load_tensors
from tabir_core.tensors import Tensors, layout_of
from tabir_ingest.encode_table import read_rows
from tabir_ingest.loading import load_records
from tabir_tasks.synthesis.marginals.task import Synthesis


class Unnoised:
    """A gate that shows what it was given."""

    def release(self, values, sensitivity):
        self.sensitivity = sensitivity
        return values


def hostile_plans(task):
    generator = torch.Generator().manual_seed(0)
    honest = task.broadcast(task.initial_state(), 1, 600)
    yield honest
    yield Tensors(honest, shares=torch.full_like(honest["shares"], 1e300))
    yield Tensors(honest, queries=honest["queries"] * 0, shares=torch.ones_like(honest["shares"]))
    for reach in (3, 8, 40, 2**31 - 1):
        for _ in range(10):
            plan = honest.map(lambda t, r=reach: torch.randint(-r, r, t.shape, generator=generator).to(t.dtype))
            yield Tensors(plan, cuts=plan["cuts"] * 20)


@pytest.mark.parametrize(("unit", "added"), [("row", 1), ("patient", 25)])
def test_no_broadcast_lets_one_unit_move_the_counts_past_the_sensitivity(clinic, unit, added):
    job = job_for(clinic.schema, {"unit": unit})
    task, mechanism = Synthesis(job), Unnoised()
    without = task.site_task("one", load_records(job, clinic.data))
    with clinic.data.open("a") as file:
        file.write("newcomer,99,999,,2023-12-31,2\n" * added)
    within, moves = task.site_task("one", load_records(job, clinic.data)), []
    for plan in hostile_plans(task):
        one, other = (site.contribute(plan, None, 1, mechanism)[0] for site in (without, within))
        assert layout_of(one) == task.plan.stages[0].contribution
        moves.append(float((one - other)["counts"].norm()) / mechanism.sensitivity)
    assert within.rows == without.rows + 1
    assert moves[0] == pytest.approx(1) and max(moves) < 1 + 1e-9


def test_records_reach_the_generator_only_through_the_gate(clinic, monkeypatch):
    """With a gate that tells nothing, two tables of one size give the same bytes, though one has a rare category."""

    def nothing(mechanism, values, sensitivity):
        return Tensors(counts=torch.from_numpy(np.random.default_rng(0).normal(5, 5, values["counts"].shape)))

    monkeypatch.setattr(NoiseMechanism, "release", nothing)
    assert clinic.synthesize("--save", clinic.folder / "one").status == 0
    other = clinic.patients(600, seed=1).assign(bill=0.12345)
    other.loc[0, "ward"] = "999"
    other.to_csv(clinic.data, index=False)
    assert clinic.synthesize("--save", clinic.folder / "other").status == 0
    one, other = (load_tensors(clinic.folder / name / "generator.safetensors") for name in ("one", "other"))
    assert one[1] == other[1] and all(torch.equal(one[0][name], other[0][name]) for name in one[0])


def test_the_ledger_has_every_release_and_refuses_a_second_table(clinic, monkeypatch):
    noises, release, state = [], NoiseMechanism.release, clinic.folder / "state"

    def watched(mechanism, values, sensitivity):
        noised = release(mechanism, values, sensitivity)
        noises.append(float((noised - values)["counts"].std()) / sensitivity)
        return noised

    monkeypatch.setattr(NoiseMechanism, "release", watched)
    assert clinic.synthesize("--epsilon", 1, "--delta", 1e-5, "--state", state).status == 0
    (event,) = json.loads(tabir("budget", state, "--json").out)["events"]
    assert event["steps"] == len(noises) and np.mean(noises) == pytest.approx(event["noise_multiplier"], rel=0.02)
    assert 0.95 < independent_epsilon([event], 1e-5) <= 1
    first = clinic.out.read_text()
    again = clinic.synthesize("--epsilon", 0.5, "--delta", 1e-5, "--state", state)
    assert again.status and "ledger" in again.err and clinic.out.read_text() == first
    unprotected = clinic.synthesize("--method", "ctgan", "--no-privacy", "--steps", 1, "--state", state)
    assert unprotected.status == 2 and "--max-epsilon inf" in unprotected.err


def test_ctgan_leaves_the_ledger_unbounded(clinic):
    state = clinic.folder / "state"
    assert clinic.synthesize("--method", "ctgan", "--no-privacy", "--steps", 1, "--state", state).status == 0
    assert "unbounded" in tabir("budget", state).out


@pytest.mark.parametrize("name", ["steps", "starts", "mass", "bins", "weights"])
@pytest.mark.parametrize("factor", [-1, 1e35])
def test_a_site_refuses_a_malformed_generator_or_keeps_to_the_schema(fitted, tmp_path, name, factor):
    clinic = fitted("marginals")
    job, (result, _) = job_for(clinic.schema, {}), load_tensors(clinic.run / "generator.safetensors")
    site = Synthesis(job).site_task("one", load_records(job, clinic.data))
    result[name] = (result[name].double() * factor).clamp(-1e38, 1e38 if name != "bins" else 1e9).to(result[name].dtype)
    if (name, factor) == ("weights", -1):  # any weights of a sane size are some model's
        site.save(result, tmp_path)
        assert len(load_records(job, tmp_path / "synthetic.csv")) == len(clinic.rows)
    else:
        with pytest.raises(ProtocolError, match="malformed"):
            site.save(result, tmp_path)


def test_one_row_in_another_encoding_does_not_change_how_the_others_are_counted(tmp_path):
    schema = Schema.model_validate({"columns": {"town": {"type": "category", "values": ["Bern", "Zürich"]}}})
    table = ("town\n" + "Bern\n" * 960 + "Zürich\n" * 40).encode("utf-8-sig")
    (tmp_path / "towns.csv").write_bytes(table + "Zürich\n".encode("cp1252"))

    with pytest.raises(InputError, match="mixes encodings: line 1 is UTF-8, and line 1002 is not"):
        read_rows(tmp_path / "towns.csv", schema)
