import pytest
import torch
from torch.testing import assert_close

from support.masking import Cohort
from tabir_core.aggregation.codec import Codec
from tabir_core.aggregation.masked import Masked
from tabir_core.aggregation.plain import Plain
from tabir_core.privacy.plan import Stage
from tabir_core.tensors import Spec, Tensors

ROWS = {f"site-{at}": rows for at, rows in enumerate([7, 30, 100, 887, 1024])}


def carried(values, method, *, averaged=False, exact=False, stated_rows=2048, drops=None):
    stage = Stage("any", contribution={"a": Spec((999,), torch.float64)}, averaged=averaged)
    codec = Codec(stage, exact, len(ROWS), stated_rows)
    weights = {site: codec.weight(rows) for site, rows in ROWS.items()}
    cohort = Cohort(values, 4, weights, drops, codec.layout, method, codec.cohort_weight)
    recovered = cohort.recover()
    return codec.total(recovered, sum(ROWS[site] for site in recovered.sites))


def on_a_grid(scale=2.0**-16):
    generator = torch.Generator().manual_seed(0)
    return {
        site: Tensors(a=torch.randint(-(2**20), 2**20, (999,), generator=generator).double() * scale) for site in ROWS
    }


@pytest.mark.parametrize("stated_rows", [2048, 2**60])
def test_shares_of_noise_add_up_exactly_whatever_the_coordinator_says_of_the_rows(stated_rows):
    """Any rounding that depended on a site's own value or weight would say something of that value."""
    values = on_a_grid()
    total = carried(values, Masked(), exact=True, stated_rows=stated_rows, drops={"site-4": 0})

    assert_close(total.values, sum(values[site] for site in total.sites), atol=0, rtol=0)


@pytest.mark.parametrize("method", [Masked(), Plain()])
def test_sums_are_added_and_updates_are_averaged_by_rows(method):
    values = on_a_grid()
    added, averaged = carried(values, method), carried(values, method, averaged=True)

    assert_close(added.values, sum(values.values()))
    assert_close(averaged.values, sum(values[site] * rows for site, rows in ROWS.items()) / 2048)
    assert added.rows == averaged.rows == 2048


def test_the_range_of_a_sum_grows_with_the_rows():
    values = on_a_grid(scale=2.0**8)  # up to 2^28, where one record may add 2^18

    assert_close(carried(values, Masked()).values, sum(values.values()))
