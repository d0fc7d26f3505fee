"""The model that canaries train, and the attack on it.

Each canary has a weight to itself. A round moves it by one clip for each time that the canary was sampled, plus noise.
"""

import numpy as np
from scipy import special, stats
from torch import nn

from tabir_client.budget import rounded_count
from tabir_core.job.settings import Settings
from tabir_server.captures import Capture
from tabir_tasks.training.stage import dp_sgd_sampling

# Weights that no record moves, which show the noise. One more takes the blanks that stand in for canaries left out.
IDLE = 500


def build(canaries: int) -> nn.Module:
    weights = nn.Embedding(canaries + IDLE + 1, 1)
    nn.init.zeros_(weights.weight)
    return nn.Sequential(weights, nn.Flatten())


class Watcher:
    """Adds up, round by round, the log likelihood ratio of each canary's being in."""

    def __init__(self, settings: Settings, rows: int) -> None:
        self.scores = np.zeros(settings.federation.sites * rows)
        public, clip = rounded_count(rows), settings.privacy.clip
        rate, steps = dp_sgd_sampling(settings, public)
        if settings.steps_at_coordinator:
            self._one_clip = -clip / (settings.federation.sites * public)
        else:
            self._one_clip = settings.training.learning_rate * clip / (rate * public)
        self._times = np.unique([min(1, steps), *stats.binom.ppf(np.linspace(1e-4, 1 - 1e-4, 200), steps, rate)])
        self._log_chances = stats.binom.logpmf(self._times, steps, rate)

    def __call__(self, capture: Capture) -> None:
        (moved,) = capture.mean.values()
        seen, idle = np.split(moved[:-1, 0].double().numpy() / self._one_clip, [len(self.scores)])
        variance = max(np.square(idle).mean(), 1e-6)
        ratios = (seen[:, None] * self._times - self._times**2 / 2) / variance
        self.scores += special.logsumexp(ratios + self._log_chances, 1)
