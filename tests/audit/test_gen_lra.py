import tracemalloc

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from tabir_audit.synthetic.density import Kde
from tabir_audit.synthetic.gen_lra import gen_lra
from tabir_core.errors import InputError


def refit(targets, synthetic, reference, k, bandwidth=1.0, floor=0.0):
    def log_density(rows, points):
        kde = stats.gaussian_kde(rows.T, lambda kde: bandwidth * kde.silverman_factor())
        return np.log(kde(points.T) + floor) if floor else kde.logpdf(points.T)

    nearest = synthetic[cdist(targets, synthetic).argsort(1)[:, :k]]
    return [
        (log_density(np.vstack([reference, x]), near) - log_density(reference, near)).sum()
        for x, near in zip(targets, nearest, strict=True)
    ]


def draws(columns, reference=300, tails=100):
    """Targets, synthetic rows and reference rows, with correlated columns."""
    rng = np.random.default_rng(0)
    mixing = np.eye(columns) + rng.normal(size=(columns, columns)) / (2 * columns**0.5)
    return [rng.standard_t(tails, (count, columns)) @ mixing for count in (20, 250, reference)]


@pytest.mark.parametrize(
    ("columns", "reference", "k"), [(1, 300, 5), (2, 4, 1), (8, 3000, 200), (3, 300, 1000), (60, 300, 20)]
)
def test_it_equals_a_literal_refit(columns, reference, k):
    rows = draws(columns, reference)

    assert gen_lra(*rows, k=k, floor=0) == pytest.approx(refit(*rows, k), abs=1e-5)


@pytest.mark.parametrize("bandwidth", [0.1, 1, 3])
def test_it_equals_the_refit_where_densities_underflow(bandwidth):
    targets, synthetic, reference = draws(5, tails=2)
    targets[:2] *= 300
    synthetic[:2] = targets[:2] * 1.01
    expected = refit(targets, synthetic, reference, 50, bandwidth)

    assert max(expected) > 1000
    assert gen_lra(targets, synthetic, reference, 50, bandwidth=bandwidth, floor=0) == pytest.approx(expected, abs=1e-4)


def test_by_default_densities_have_the_authors_floor():
    rows = draws(5, tails=2)

    assert gen_lra(*rows, k=250) == pytest.approx(refit(*rows, 250, floor=1e-20), abs=1e-5)
    assert gen_lra(*rows, k=250) != pytest.approx(refit(*rows, 250), abs=0.1)


@pytest.mark.parametrize(("columns", "unit"), [(60, 1), (4, 1e6)])
def test_the_floor_does_not_flatten_a_wide_or_unscaled_table(columns, unit):
    rows = [unit * (each + 1e4) for each in draws(columns)]

    assert gen_lra(*rows, k=5) == pytest.approx(refit(*rows, 5), abs=1e-4)


def test_a_constant_or_repeated_column_changes_nothing():
    rows = draws(3)
    padded = [np.column_stack([each, np.full(len(each), 0.1), each]) for each in rows]

    assert gen_lra(*padded, k=20, floor=0) == pytest.approx(refit(*rows, 20), abs=1e-4)


@pytest.mark.parametrize("reference", [np.ones((30, 6)), np.eye(6)[:3]])
def test_a_singular_reference_still_finds_the_copied_targets(reference):
    targets = draws(6)[0]
    scores = gen_lra(targets, targets[:10], reference, k=1, floor=0)

    assert np.isfinite(scores).all()
    assert scores[:10].mean() > scores[10:].mean()


def test_the_density_is_scipys():
    points, _, rows = draws(4, tails=2)

    assert Kde(rows).log_density(points) == pytest.approx(stats.gaussian_kde(rows.T, "silverman").logpdf(points.T))


def test_memory_does_not_grow_with_targets_times_reference_rows():
    rng = np.random.default_rng(0)
    targets, synthetic, reference = (rng.normal(size=(count, 2)) for count in (4000, 2, 8000))
    tracemalloc.start()
    gen_lra(targets, synthetic, reference)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 4000 * 8000 / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [["a", "b"]]}, "Encode its categories"),
        ({"targets": [1.0, 2.0]}, r"shape \(rows, columns\)"),
        ({"synthetic": [[1.0, np.nan]]}, "synthetic holds NaN"),
        ({"reference": [[1.0, 2.0]]}, "2 or more rows"),
        ({"reference": np.eye(3)}, "2, 2 and 3 columns"),
        ({"k": 0}, "k should be"),
        ({"k": 2.5}, "k should be"),
        ({"bandwidth": 0}, "bandwidth should be"),
        ({"floor": -1}, "floor should be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        gen_lra(**dict(zip(["targets", "synthetic", "reference"], draws(2), strict=True)) | change)
