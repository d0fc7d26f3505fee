import numpy as np
import pytest
import torch

from support.jobs import blobs
from tabir_core.data.records import TensorRecords
from tabir_core.errors import InputError
from tabir_ingest.splits import split

RECORDS = blobs(6000, features=10, classes=10)


def class_counts(how, sites, seed=0):
    return np.array(
        [RECORDS.targets[partition.positions].bincount(minlength=10) for partition in split(RECORDS, sites, how, seed)]
    )


@pytest.mark.parametrize("how", ["iid", "dirichlet:0.5", "Dirichlet:0.001", "labels:1", "labels:3"])
@pytest.mark.parametrize("sites", [10, 37, 1000])
def test_every_record_goes_to_one_site_and_no_site_is_empty(how, sites):
    partitions = [partition.positions.tolist() for partition in split(RECORDS, sites, how, 0)]

    assert len(partitions) == sites
    assert all(partitions)
    assert sorted(position for partition in partitions for position in partition) == list(range(6000))


def test_splits_follow_the_seed():
    assert (class_counts("dirichlet:1", 5) == class_counts("dirichlet:1", 5)).all()
    assert (class_counts("dirichlet:1", 5) != class_counts("dirichlet:1", 5, seed=1)).any()


def test_iid_is_even():
    assert set(class_counts("iid", 7).sum(1)) == {857, 858}


@pytest.mark.parametrize("alpha", [0.2, 5])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    counts = np.stack([class_counts(f"dirichlet:{alpha}", 10, seed) for seed in range(20)])
    shares = counts / counts.sum(1, keepdims=True)

    assert shares.var() == pytest.approx(0.1 * 0.9 * (1 / (10 * alpha + 1) + 1 / 600), rel=0.1)


def test_by_label_gives_each_site_that_many_classes():
    assert set((class_counts("labels:3", 8) > 0).sum(1)) == {3}


def test_numbers_to_predict_are_split_by_their_deciles():
    records = TensorRecords(torch.zeros(1000, 1), torch.arange(1000.0))
    assert all(len((partition.positions // 100).unique()) == 1 for partition in split(records, 10, "labels:1", 0))


@pytest.mark.parametrize(
    ("how", "sites", "message"),
    [
        ("random", 3, "--split is iid"),
        ("dirichlet:0", 3, "A above 0"),
        ("dirichlet:nan", 3, "A above 0"),
        ("labels:2", 3, "K from 4 to 10"),
        ("iid", 6001, "cannot be split"),
    ],
)
def test_impossible_splits(how, sites, message):
    with pytest.raises(InputError, match=message):
        split(RECORDS, sites, how, 0)


def test_a_site_takes_only_its_own_records_to_a_device():
    own = split(RECORDS, 4, "iid", seed=0)[1].on(torch.device("meta"))

    assert (own.inputs.shape, own.take(torch.arange(3)).inputs.device.type) == ((1500, 10), "meta")
