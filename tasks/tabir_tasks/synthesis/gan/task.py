"""The image GAN as a task for one site."""

from pathlib import Path

from tabir_core.aggregation.plain import Plain
from tabir_core.agreement import Agreement
from tabir_core.devices import choose_device
from tabir_core.job.job import Job
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.privacy.plan import Sampling, Stage
from tabir_server.events import Listener
from tabir_tasks.synthesis.gan.generator import Gan
from tabir_tasks.synthesis.gan.networks import Shape
from tabir_tasks.synthesis.gan.reading import read_real
from tabir_tasks.synthesis.gan.recipe import PRIVATE_BATCH
from tabir_tasks.synthesis.gan.training import train


class GanTask:
    """Trains a GAN on the images in `data`. Each step is one release on a Poisson sample.

    The job gives the steps and the seed as `training.local_steps` and `training.seed`. Ledgers know it by that digest.
    """

    def __init__(self, job: Job, data: Path, shape: Shape | None, device: str) -> None:
        self._steps = steps = job.settings.training.local_steps or 1
        self._seed, self._device = job.settings.training.seed, choose_device(device)
        self.real = read_real(data, shape, job.settings.privacy.person_column)
        self.records = self.real.records
        stage = Stage("adversarial training", sampling=lambda rows: Sampling(min(1.0, PRIVATE_BATCH / rows), steps))
        self.agreement = Agreement.of(job, [stage], {}, Plain(), {})

    def fit(self, mechanism: NoiseMechanism | None, listener: Listener) -> Gan:
        """Returns the generator. Under DP, the records reach it only through `mechanism`."""
        delta = self.agreement.settings.privacy.delta
        return train(self.real, mechanism, delta, self._steps, self._device, self._seed, listener)
