"""Training as a stage of the privacy plan."""

import math

from tabir_core.job.settings import Settings
from tabir_core.privacy.plan import Sampling, Stage


def dp_sgd_sampling(settings: Settings, public_rows: int) -> Sampling:
    """Returns the sample rate and the steps of a round of DP-SGD, at a site with this public count."""
    if settings.steps_at_coordinator:
        return Sampling(settings.privacy.sample_rate)
    training = settings.training
    steps = training.local_steps or training.epochs * math.ceil(public_rows / training.batch_size)
    return Sampling(min(1.0, training.batch_size / public_rows), steps)


def training_stage(settings: Settings) -> Stage:
    """Returns the stage without its tensors, which only building the model reveals."""
    return Stage(
        "training",
        settings.training.rounds,
        sensitivity=settings.privacy.clip,
        averaged=not settings.steps_at_coordinator,
        sampling=lambda public_rows: dp_sgd_sampling(settings, public_rows),
    )
