"""Milliseconds for a training step of 256 records: plain SGD, Opacus's modes, and Tabir's with its secure noise."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import fashion, models
from tabir_client.dp_sgd.preflight import preflight
from tabir_core.data.records import TensorRecords
from tabir_core.devices import reuse_free_memory
from tabir_core.job.keys import TrainingSettings
from tabir_core.models import optimizer
from tabir_core.models.learner import Learner
from tabir_core.privacy.accounting import Event
from tabir_core.privacy.mechanism import NoiseMechanism

ROWS, BATCH, TURNS, STEPS = 60_000, 256, 15, 4
BUILDERS = {"mlp": models.mlp, "cnn": fashion.cnn, "resnet": models.resnet}
SHAPES = {"mlp": (1, 28, 28), "cnn": (1, 28, 28), "resnet": (3, 32, 32)}

Step = Callable[[], None]


def torch_step(module: nn.Module, records: TensorRecords, mode: str) -> Step:
    loss, sgd = nn.CrossEntropyLoss(), torch.optim.SGD(module.parameters(), lr=0.01)
    if mode != "plain":
        loader = DataLoader(TensorDataset(torch.arange(100 * BATCH)), BATCH)
        private = opacus.PrivacyEngine().make_private(
            module=module,
            optimizer=sgd,
            criterion=loss,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        module, sgd, loss = private[0], private[1], private[2] if mode == "ghost" else loss

    def step() -> None:
        sgd.zero_grad()
        loss(module(records.inputs), records.targets).backward()
        sgd.step()

    return step


def tabir_step(module: nn.Module, records: TensorRecords) -> Step:
    """What a site of 60,000 records does for each step, from drawing its Poisson sample on."""
    learner, settings = Learner(module, private=True), TrainingSettings(rounds=1, learning_rate=0.01)
    clipper, mechanism = (
        preflight(learner, records.take(torch.arange(1)), 1.0),
        NoiseMechanism(Event(1.0, BATCH / ROWS, 10**9), ROWS),
    )
    weights = learner.weights()

    def step() -> None:
        sample = mechanism.sample(ROWS) % BATCH  # of the images that the others are given
        noised = mechanism.release(clipper.clipped_sum(records, sample, mechanism.usual_sample_size), clipper.clip)
        optimizer.descend(weights, noised.map(lambda tensor: tensor.div_(BATCH)), {}, settings)

    return step


def in_turns(steps: dict[str, Step], device: torch.device) -> dict[str, float]:
    """Each takes a few steps in turn, so that a change in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(TURNS):
        for name, step in steps.items():
            step()
            torch.cpu.synchronize() if device.type == "cpu" else torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(STEPS):
                step()
            torch.cpu.synchronize() if device.type == "cpu" else torch.cuda.synchronize()
            times[name].append((time.perf_counter() - began) / STEPS * 1e3)
    return {name: statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    reuse_free_memory()  # for all alike
    for name in ("mlp", "cnn") if device.type == "cpu" else SHAPES:
        records = TensorRecords(torch.randn(BATCH, *SHAPES[name]).to(device), torch.randint(10, (BATCH,)).to(device))
        build = BUILDERS[name]
        steps = {mode: torch_step(build().to(device), records, mode) for mode in ("plain", "ghost", "hooks", "ew")}
        took = in_turns(steps | {"Tabir": tabir_step(build().to(device), records)}, device)
        best = min(took[mode] for mode in ("ghost", "hooks", "ew"))
        print(f"{name}: " + "  ".join(f"{mode} {ms:.1f}" for mode, ms in took.items()))
        ours, theirs = took["Tabir"] / took["plain"], best / took["plain"]
        print(
            f"  over a plain step: Tabir {ours:.2f}, Opacus at best {theirs:.2f}, or {theirs / ours:.2f} times Tabir's"
        )


if __name__ == "__main__":
    main()
