"""A private simulation's split, in which no record's site depends on another record."""

from collections import Counter

import pytest
import torch

from support.jobs import PRIVATE, REGRESSION, blobs, make_job
from tabir_core.data.records import DatasetRecords, Subset, TensorRecords
from tabir_core.errors import InputError
from tabir_simulation.scenario import Sources

RECORDS = blobs(900)
FEW_VALUES = TensorRecords(RECORDS.inputs.sign(), RECORDS.targets)
NUMBERS = TensorRecords(RECORDS.inputs, RECORDS.inputs[:, 1].index_fill(0, torch.tensor(0), 500))
PEOPLE = TensorRecords(RECORDS.inputs, RECORDS.targets, owners=1 + torch.arange(900) // 3)


def contents(partitions):
    return Counter(
        (site, *row)
        for site, partition in enumerate(partitions)
        for row in partition.take(torch.arange(len(partition))).inputs.tolist()
    )


@pytest.mark.parametrize("how", ["iid", "dirichlet:0.5", "labels:3"])
@pytest.mark.parametrize(
    "records", [RECORDS, FEW_VALUES, NUMBERS, PEOPLE], ids=["classes", "copies", "numbers", "people"]
)
def test_removing_one_unit_moves_no_other(tmp_path, records, how):
    job = make_job(tmp_path, privacy=PRIVATE, federation={"sites": 4}, data=REGRESSION if records is NUMBERS else {})
    whole, size = contents(Sources([records], ["all"], how).deal(job)), 3 if records is PEOPLE else 1

    assert whole.total() == 900
    for start in (0, 300, 891):
        others = Subset(records, torch.cat([torch.arange(start), torch.arange(start + size, 900)]))
        without = contents(Sources([others], ["all"], how).deal(job))
        assert ((whole - without).total(), (without - whole).total()) == (size, 0)


@pytest.mark.parametrize("records", [RECORDS, FEW_VALUES], ids=["all differ", "copies"])
def test_iid_is_even_but_for_chance_and_follows_the_seed(tmp_path, records):
    first, second = (
        Sources([records], ["all"]).deal(make_job(tmp_path, privacy=PRIVATE, training={"seed": seed}))
        for seed in (0, 1)
    )

    assert [len(partition) for partition in first] == pytest.approx([300] * 3, abs=45)  # three deviations
    assert first[0].positions.tolist() != second[0].positions.tolist()


def test_a_person_stays_at_one_site(tmp_path):
    partitions = Sources([PEOPLE], ["all"], "dirichlet:1").deal(make_job(tmp_path, privacy=PRIVATE))

    assert sum(len(partition.people().unique()) for partition in partitions) == 300


@pytest.mark.parametrize("privacy", [PRIVATE, {}], ids=["private", "off"])
@pytest.mark.parametrize("how", ["labels:1", "dirichlet:0.3"])
def test_held_out_records_go_where_their_class_is_trained_on(tmp_path, privacy, how):
    job, sources = make_job(tmp_path, privacy=privacy), Sources([blobs(6000)], ["all"], how)
    trained, held_out = (
        torch.stack([partition.whole.targets[partition.positions].bincount(minlength=3) for partition in partitions])
        for partitions in (sources.deal(job), sources.deal_held_out(job, Sources([blobs(3000, 1)], ["test"])))
    )

    assert (trained / trained.sum(0)).max() > 0.6
    assert (trained / trained.sum(0) - held_out / held_out.sum(0)).abs().max() < (0.07 if "dirichlet" in how else 1e-6)


def test_a_dataset_that_augments_by_torchs_generator_is_dealt_alike_each_time_and_any_other_is_refused(tmp_path):
    class Jittered(list):
        generator = None

        def __getitem__(self, position):
            return super().__getitem__(position) + torch.randn(4, generator=self.generator), 0

    job, dataset = make_job(tmp_path, privacy=PRIVATE), Jittered(RECORDS.inputs[:60])
    whole, without_first = (
        Sources([DatasetRecords(own)], ["all"]).deal(job) for own in (dataset, Jittered(RECORDS.inputs[1:60]))
    )

    assert set(whole[0].positions.tolist()) - {0} == set((without_first[0].positions + 1).tolist())
    dataset.generator = torch.Generator()
    with pytest.raises(InputError, match=r"Move the random part to data\.augment"):
        Sources([DatasetRecords(dataset)], ["all"]).deal(job)
