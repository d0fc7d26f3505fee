"""Makes the updates for the two controls: one that must leak, and one that must not."""

from dataclasses import replace

import torch
from torch import Tensor

from tabir_audit.inversion.evidence import Evidence, as_at_a_site, trainable_alone
from tabir_core.data.records import Batch
from tabir_core.job.keys import TrainingSettings
from tabir_core.models import optimizer
from tabir_core.tensors import Tensors
from tabir_simulation.subject import Subject


def of_one_record(subject: Subject, evidence: Evidence, record: Batch, settings: TrainingSettings) -> Evidence:
    """Makes the update of a site that has one record and no defence, and otherwise trains as the real one did.

    An exact gradient would be easier than the real update, and so would hide that dropout or Adam blinds the attack.
    """
    site = as_at_a_site(subject, evidence)
    steps = evidence.uses
    batch = trainable_alone(site, record)
    start = site.weights().map(Tensor.clone)
    moments = optimizer.initial_state(start, settings)
    total = start.zeros()
    for _ in range(steps):
        gradient = site.gradient(site.mean_loss(batch))
        total = total + gradient
        optimizer.descend(site.weights(), gradient, moments, settings)
    travel: Tensors = (site.weights() - start).map(Tensor.float)
    seen = travel / -settings.learning_rate if evidence.signs_only else total.map(Tensor.float)
    moved = travel if steps > 1 else None
    return replace(evidence, gradient=seen / steps, records=1, steps=steps, travel=moved, is_even=steps == 1)


def of_no_record(evidence: Evidence) -> Evidence:
    """Makes an update of pure Gaussian noise, with each tensor as large as it was in `evidence`."""
    return replace(evidence, gradient=evidence.gradient.map(lambda g: torch.randn_like(g) * g.square().mean().sqrt()))
