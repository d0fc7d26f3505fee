"""Buffers, frozen and tied weights, half precision, and the user's own module."""

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from support.federation import Federation, identity, phase_of, train
from support.jobs import MASKED, PRIVATE, blob_sites, blobs, make_job
from tabir_client.site import Site
from tabir_core.data.records import TensorRecords
from tabir_core.errors import InputError, ProtocolError
from tabir_core.job.code import load_object
from tabir_core.tensor_files import load_tensors
from tabir_core.tensors import unpack
from tabir_tasks.training.builder import Training

OWN = {"factory": "own.py:build"}
NORMALISED = """
def build():
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 8), nn.Linear(8, 3))
    model[1].requires_grad_(False)
    model.register_buffer("table", torch.tensor([2**60 + 1, -7]))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("flags", torch.tensor([True, False]))
    return model
"""


def traffic(federation):
    """Runs it, and returns the names of the tensors that went each way in the rounds."""
    down, up = set(), set()

    def link(name, request):
        answer = federation.deliver(name, request)
        if phase_of(request):
            down.update(request.tensors)
            up.update(answer.tensors)
        return answer

    federation.link = link
    federation.run()
    return down, up


@pytest.mark.parametrize("method", ["plain", "masked"])
@pytest.mark.parametrize("strategy", [{"name": "fedadam"}, {"server_learning_rate": 3.0}, {"name": "scaffold"}])
def test_buffers_are_averaged_and_never_stepped(tmp_path, strategy, method):
    partitions = [TensorRecords(partition.inputs * 1000 + 5, partition.targets) for partition in blob_sites(10, 20, 50)]
    job = make_job(tmp_path, NORMALISED, model=OWN, strategy=strategy, aggregation={"method": method})
    model = train(job, partitions, tmp_path).model()

    assert_close(model["0.running_var"], sum(len(partition) * partition.inputs.var(0) for partition in partitions) / 80)
    assert_close(model["0.num_batches_tracked"], torch.tensor(2))
    assert model["table"].tolist() == [2**60 + 1, -7]
    assert (model["mask"].tolist(), model["flags"].tolist()) == ([0, -torch.inf], [True, False])


def test_frozen_weights_never_travel_and_controls_cover_trainable_weights_only(tmp_path):
    job = make_job(tmp_path, NORMALISED, model=OWN, strategy={"name": "scaffold"})
    down, up = traffic(Federation(job, blob_sites(10, 20, 30), tmp_path))

    trainable, buffers = (
        ["0.weight", "0.bias", "2.weight", "2.bias"],
        ["0.running_mean", "0.running_var", "0.num_batches_tracked", "table"],
    )
    shared = {f"buffers/{name}" for name in buffers}
    assert down == shared | {f"{group}/{name}" for group in ("weights", "strategy/c") for name in trainable}
    assert up == shared | {f"strategy/{group}/{name}" for group in ("delta_y", "delta_c") for name in trainable}


def test_a_site_with_another_frozen_base_is_refused(tmp_path):
    jobs = []
    for name in "ab":
        job = make_job(tmp_path / name, NORMALISED, model=OWN | {"weights": "start.safetensors"})
        state = load_object(job, "", "own.py:build")().state_dict()
        save_file(state, tmp_path / name / "start.safetensors")
        jobs.append(job)
    federation, other = Federation(jobs[0], blob_sites(5, 5), tmp_path), Training(jobs[1])
    site = Site(other.agreement, other.site_task("site-2", blobs(5)), identity("site-2"), tmp_path / "site-2")

    with pytest.raises(ProtocolError, match=r"differ: the model's frozen weights is [^;]*$"):
        federation.coordinator.roster.admit("site-2", site.hello())


@pytest.mark.parametrize("privacy", [{}, PRIVATE])
def test_tied_weights_go_once_and_the_users_module_is_left_as_it_was(tmp_path, privacy):
    code = """
    MODEL = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    MODEL[2].weight = MODEL[0].weight
    def build(): return MODEL
    """
    job = make_job(tmp_path, code, model=OWN, privacy=privacy, training={"rounds": 3})
    module = load_object(job, "", "own.py:build")()
    before = module[0].weight.clone()
    federation = Federation(job, blob_sites(30, 30, 30), tmp_path)

    assert traffic(federation)[0] == {"weights/0.weight", "weights/0.bias", "weights/2.bias"}
    assert torch.equal(module[0].weight, before)
    assert module[1].inplace
    assert not any(layer._forward_hooks or layer._backward_hooks for layer in module.modules())
    module.load_state_dict(federation.model(), strict=True)
    assert not torch.equal(module[2].weight, before)


def test_batchnorm_under_dp_is_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match=r"Layer '0' \(BatchNorm1d\).*GroupNorm"):
        Federation(make_job(tmp_path, NORMALISED, model=OWN, privacy=PRIVATE), blob_sites(9, 9, 9), tmp_path)


def test_a_last_batch_of_one_does_not_break_batchnorm(tmp_path):
    job = make_job(tmp_path, NORMALISED, model=OWN, training={"batch_size": 8})
    assert train(job, blob_sites(9, 17, 65), tmp_path).rounds()[-1]["round"] == 2


def test_half_precision_keeps_steps_that_are_too_small_for_it(tmp_path):
    code = """
    def build():
        model = nn.Linear(4, 3).bfloat16()
        nn.init.ones_(model.weight)
        return model

    class Creep(tabir.Strategy):
        def apply(self, weights, state, aggregate):
            return weights + 2.0**-10, state
    """
    job = make_job(
        tmp_path, code, model=OWN, strategy={"name": "own.py:Creep"}, training={"rounds": 8}, aggregation=MASKED
    )
    model = train(job, blob_sites(5, 5, 5), tmp_path).model()

    assert_close(model["weight"], torch.full((3, 4), 1 + 2.0**-7, dtype=torch.bfloat16), atol=0, rtol=0)


@pytest.mark.parametrize("privacy", [{}, PRIVATE])
def test_the_server_control_is_always_the_weighted_mean_of_all_sites_controls(tmp_path, privacy):
    """Three of five are asked. One upload is spoilt, and sites and the coordinator restart."""
    tables = {"federation": {"sites": 5, "cohort": 3, "quorum": 2}, "training": {"rounds": 10, "momentum": 0.9}}
    job = make_job(tmp_path, strategy={"name": "scaffold"}, privacy=privacy, **tables)
    federation, spoilt, checked = Federation(job, blob_sites(20, 50, 90, 300, 2000), tmp_path), [], []

    def link(name, request):
        answer = federation.deliver(name, request)
        if federation.round == 4 and not spoilt:
            spoilt.append(answer.tensors.popitem())
        federation.restart_site(name)
        return answer

    def check(record):
        total = 0
        for name, (_, receipt, *_) in federation.coordinator.roster.standings().items():
            if not receipt:
                continue
            (path,) = (tmp_path / name).rglob(f"{receipt}.safetensors")
            total += unpack(unpack(load_tensors(path)[0])["state"])["c_i"] * len(federation.partitions[name])
        assert_close(dict(unpack(federation.committed()["strategy"])["c_sum"] / 2460), dict(total / 2460))
        checked.append(len(record.sites))
        if record.round == 6:
            raise KeyboardInterrupt

    federation.link = link
    with pytest.raises(KeyboardInterrupt):
        federation.run(check)
    federation.restart_coordinator()
    federation.run(check)
    assert checked == [3, 3, 3, 2, 3, 3, 3, 3, 3, 3]


def test_a_layer_that_moves_its_weights_as_it_runs_is_still_trained(tmp_path):
    code = """
    class Moving(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clone()
            return super().forward(x)

    def moving(): return Moving(4, 3)
    def still(): return nn.Linear(4, 3)
    """
    partitions, jobs = (
        blob_sites(20, 70, 130),
        {n: make_job(tmp_path / n, code, model={"factory": f"own.py:{n}"}) for n in ("moving", "still")},
    )

    assert_close(*(train(job, partitions, tmp_path / name).model() for name, job in jobs.items()), atol=0, rtol=0)
