"""The two halves of ckks, talking directly."""

import ast
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from tenseal.sealapi import Modulus, util
from torch.testing import assert_close

import tabir
from support.federation import identity
from support.masking import Cohort, random_contributions
from tabir import AttemptError, Payload, ProtocolError, SharedKey, Spec, Tensors, UnfitError
from tabir_core.aggregation import ckks
from tabir_core.aggregation.ckks import Ckks, ciphertexts, seal

ANNOUNCE, ENCRYPT, DECRYPT = range(3)
BOUND, STEP = 2.0**18, 2.0**-44


def cohort_of(contributions, quorum, **options):
    return Cohort(contributions, quorum, method=Ckks(), **options)


def vectors(*rows):
    return {f"site-{at}": Tensors(x=torch.as_tensor(row, dtype=torch.float64)) for at, row in enumerate(rows)}


def test_it_uses_only_what_tabir_offers_to_plug_ins_and_the_codec():
    nodes = [node for path in Path(ckks.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    whole = [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    used = {
        name.name
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        and (node.level or node.module.startswith("tabir"))
        and not node.module.startswith((ckks.__name__, "tabir_core.aggregation.codec"))
        for name in node.names
    }

    assert {"Aggregation", "SecureRandom"} <= {name for name in used if getattr(tabir, name)} == used
    assert not any(name.startswith("tabir") for name in whole)


@pytest.mark.parametrize("drops", [{}, {"site-5": ENCRYPT}, {"site-5": ENCRYPT, "site-4": ANNOUNCE}])
@pytest.mark.parametrize("scale", [1e-7, 1, 10_000])
def test_the_mean_is_the_plain_one_with_weights_from_ten_to_a_million(scale, drops):
    contributions = {site: own.map(torch.Tensor.double) for site, own in random_contributions(6, scale=scale).items()}
    cohort = cohort_of(contributions, 4, weights={f"site-{at}": 10 ** (at + 1) for at in range(6)}, drops=drops)
    total = cohort.recover()

    assert set(total.sites) == contributions.keys() - drops.keys()
    assert_close(total.mean, cohort.true_mean(total.sites), atol=1e-10 + scale * 1e-14, rtol=0)


def test_values_at_the_bound_fill_several_pieces_without_wrapping():
    signs = torch.randn(ciphertexts.PIECE * ciphertexts.DEGREE + 5).sign()
    signs[: 2 * ciphertexts.DEGREE] = 1  # a constant row gives the largest coefficient

    assert_close(
        cohort_of(vectors(*[BOUND * signs] * 2), 2).recover().mean["x"], BOUND * signs.double(), atol=1e-8, rtol=0
    )


def test_the_smallest_sites_alone_keep_their_buffers_within_a_ten_thousandth():
    layout, weights = {"x": Spec((2,), torch.float64, 2.0**32)}, {"site-0": 10, "site-1": 10, "site-2": 1_000_000}
    contributions = vectors([500, 0.25], [4e9, 0.5], [1, 1])
    total = cohort_of(contributions, 2, weights=weights, layout=layout, drops={"site-2": ENCRYPT}).recover()

    assert total.mean["x"].tolist() == pytest.approx([2e9 + 250, 0.375], abs=1e-4, rel=0)


@pytest.mark.parametrize("value", [BOUND + 1, -1e30, float("nan")])
def test_a_value_that_does_not_fit_is_an_error_at_the_site(value):
    with pytest.raises(UnfitError, match=r"x reaches .* at most 2\.62e\+05"):
        next(cohort_of(vectors([0, value], [0, 0]), 2).builder["site-0"])


def test_a_decryption_is_flooded_by_an_eighth_of_a_step_and_rounded():
    """An eighth of a step above the midpoint of two steps, an exact decryption would always round up."""
    count = 40_000
    runs = [cohort_of(vectors(*[[0.625 * STEP] * count] * 2), 2).recover().mean["x"] / STEP for _ in range(2)]

    assert all(torch.equal(steps, steps.round()) for steps in runs)
    assert runs[0].mean() == pytest.approx(stats.norm.cdf(1), abs=0.015)  # eight deviations
    assert abs(np.corrcoef(*runs)[0, 1]) < 0.04


def test_keys_are_uniform_and_ternary_and_errors_have_the_deviation_that_the_flood_assumes():
    prime, degree = ciphertexts.PRIMES[0], ciphertexts.DEGREE
    key = seal._secret_key(b"seed")
    stored = key.data()
    residues = util.inverse_ntt_negacyclic_harvey(
        [stored[at] for at in range(degree)], util.NTTTables(13, Modulus(prime))
    )
    cipher, nothing = seal.Cipher(b"seed"), torch.zeros(degree, dtype=torch.float64)
    first, second = cipher.encrypt(nothing), cipher.encrypt(nothing)

    assert np.bincount((np.array(residues) + 1) % prime) / degree == pytest.approx([1 / 3] * 3, abs=0.02)
    assert cipher.decrypt(first).std() * seal.SCALE / (degree / 2) ** 0.5 == pytest.approx(3.2, rel=0.1)
    assert not (first == second).any()
    assert seal.Cipher(b"another").decrypt(first).std() > 1


def test_the_next_site_decrypts_when_one_has_left_and_that_one_stays_in_the_sum():
    for last in random_contributions(3):
        cohort = cohort_of(random_contributions(3), 3)
        cohort.drops = dict.fromkeys(cohort.builder.keys() - {last}, DECRYPT)

        assert_close(cohort.recover().mean, cohort.true_mean(cohort.builder), check_dtype=False)
    with pytest.raises(AttemptError, match="no site decrypted"):
        cohort_of(random_contributions(3), 3, drops=dict.fromkeys(cohort.builder, DECRYPT)).recover()


def encrypted(cohort):
    """Each site's ciphertext, with the site left waiting for a sum."""
    return {site: half.send(Payload(next(half).body)).tensors["0"] for site, half in cohort.builder.items()}


def added(*parts):
    primes = np.array(ciphertexts.PRIMES, object)[:, None]
    return {"0": torch.from_numpy((sum(part.numpy().astype(object) for part in parts) % primes).astype(np.int64))}


def elsewhere(**view):
    """The second site's ciphertext, had it seen things so."""
    cohort = cohort_of(random_contributions(4), 3)
    cohort.builder = {"site-1": cohort.half("site-1", **view)}
    return encrypted(cohort)["site-1"]


THREE = b"\1\1\1\0"
NOT_SUMS = {
    "one site, so listed": lambda a, b, c, d: Payload(b"\1\0\0\0", added(a)),
    "one site, listed as three": lambda a, b, c, d: Payload(THREE, added(a)),
    "one site, three times": lambda a, b, c, d: Payload(THREE, added(a, a, a)),
    "one site twice, and the others": lambda a, b, c, d: Payload(THREE, added(a, b, b, c)),
    "other sites than are listed": lambda a, b, c, d: Payload(THREE, added(a, b, d)),
    "without the site that is asked": lambda a, b, c, d: Payload(b"\0\1\1\1", added(b, c, d)),
    "a list of another length": lambda a, b, c, d: Payload(THREE + b"\1", added(a, b, c)),
    "a part from another attempt": lambda a, b, c, d: Payload(THREE, added(a, elsewhere(binding=lambda: b"old"), c)),
    "zeros": lambda a, b, c, d: Payload(THREE, added(0 * a)),
    "the key itself": lambda a, b, c, d: Payload(THREE, added(0 * a + torch.tensor([0, 1])[:, None, None])),
    "out of range": lambda a, b, c, d: Payload(THREE, {"0": -a}),
    "floats": lambda a, b, c, d: Payload(THREE, {"0": a.double()}),
    "nothing": lambda a, b, c, d: Payload(THREE),
}


@pytest.mark.parametrize("request_for", NOT_SUMS.values(), ids=NOT_SUMS)
def test_a_site_decrypts_nothing_but_a_sum_over_a_quorum(request_for):
    cohort = cohort_of(random_contributions(4), 3)
    a, b, c, d = encrypted(cohort).values()

    with pytest.raises(ProtocolError):
        cohort.builder["site-0"].send(request_for(a, b, c, d))
    assert "sum" in cohort.builder["site-2"].send(Payload(THREE, added(a, b, c))).tensors
    with pytest.raises(StopIteration):
        cohort.builder["site-2"].send(Payload(b"\1\1\1\1", added(a, b, c, d)))


@pytest.mark.parametrize("residue", [-1, ciphertexts.PRIMES[1], 2**63 - 1])
def test_a_site_whose_last_ciphertext_is_malformed_leaves_no_trace_in_the_sum(residue, monkeypatch):
    monkeypatch.setattr(ciphertexts, "PIECE", 1)
    cohort = cohort_of(vectors(*torch.randn(3, 9000)), 2)

    def tamper(site, phase, payload):
        if (site, phase) == ("site-1", ENCRYPT):
            payload.tensors["1"].view(-1)[-1] = residue
        return payload

    cohort.tamper = tamper
    assert_close(cohort.recover().mean, cohort.true_mean(["site-0", "site-2"]))


def test_well_formed_nonsense_fails_the_attempt():
    cohort = cohort_of(random_contributions(3), 2)
    cohort.tamper = lambda site, phase, payload: (
        Payload(tensors={"0": payload.tensors["0"] ^ 1}) if (site, phase) == ("site-1", ENCRYPT) else payload
    )

    with pytest.raises(AttemptError, match="faulty"):
        cohort.recover()


def test_a_site_with_another_key_is_told_and_left_out_even_if_it_answers_first(caplog):
    cohort, other = cohort_of(random_contributions(4), 3), replace(identity("site-0"), shared_key=SharedKey())
    cohort.builder["site-0"] = cohort.half("site-0", identity=other)

    assert_close(cohort.recover().mean, cohort.true_mean(["site-1", "site-2", "site-3"]), check_dtype=False)
    assert f"site-0 holds {other.shared_key.fingerprint}" in caplog.text
    next(half := cohort.half("site-0", identity=other))
    with pytest.raises(ProtocolError, match=f"others hold {identity('site-1').shared_key.fingerprint}"):
        half.send(cohort.heard["site-1", ANNOUNCE])


def test_the_coordinator_keeps_no_sites_ciphertexts():
    cohort, alive = cohort_of(random_contributions(12), 9), []

    def tamper(site, phase, payload):
        if phase != ENCRYPT:
            return payload
        alive.append(sum(earlier() is not None for earlier in handed))
        handed.append(weakref.ref(copy := payload.tensors["0"].numpy().copy()))
        return Payload(tensors={"0": torch.from_numpy(copy)})

    cohort.tamper, handed = tamper, []
    cohort.recover()
    assert alive == [0] * 12
