"""Trains the GAN. Real images reach the discriminator's gradient and the class counts, and nothing else."""

import logging
import math

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from tabir_client.dp_sgd import Clipper
from tabir_core.data.records import Batch, Records
from tabir_core.data.units import Units
from tabir_core.devices import log_device, reuse_free_memory, send
from tabir_core.errors import InputError
from tabir_core.models.learner import Learner
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.seeds import seeded_torch
from tabir_core.tensors import Tensors
from tabir_server.events import Listener, StepCompleted, ignore
from tabir_tasks.synthesis.gan.class_counts import noisy_counts
from tabir_tasks.synthesis.gan.generator import About, Gan
from tabir_tasks.synthesis.gan.networks import Cosines, Discriminator, Forger, brightness, logistic_loss, saturation
from tabir_tasks.synthesis.gan.reading import RealImages
from tabir_tasks.synthesis.gan.recipe import COUNTING, Recipe

log = logging.getLogger(__name__)

CLIP, BETAS, GAIN = 1.0, (0.0, 0.9), 40.0


def train(
    real: RealImages,
    mechanism: NoiseMechanism | None,
    delta: float,
    steps: int,
    device: torch.device,
    seed: int = 0,
    listener: Listener = ignore,
) -> Gan:
    """Trains a GAN, under DP with `steps` releases. `seed` fixes the first weights and the fakes, not the noise."""
    units = Units(real.records, by_person=mechanism is not None)
    if mechanism is None:
        first, recipe, counts = 0, Recipe(), real.labels.bincount().double()
    else:
        first = math.ceil(COUNTING * steps)
        recipe = Recipe.under_noise(mechanism.expected_sample_size, mechanism.used.noise_multiplier)
        counts = noisy_counts(real.labels, units, mechanism, first, delta)
    kept = _classes_to_learn(counts, real)
    shares = (counts[kept] / counts.sum()).float()
    reuse_free_memory()
    log_device(device)
    with seeded_torch(seed, device):
        trainer = _Trainer(real, units, mechanism, kept, shares, recipe, device, steps)
        for step in range(first, steps):
            trainer.step(generator_moves=(steps - step - 1) % recipe.turns == 0)
            listener(StepCompleted(step + 1, steps))
        forger = trainer.averaged_forger()
    rows = mechanism.public_rows if mechanism else len(real.records)
    names = [real.names[label] if label < len(real.names) else str(label) for label in kept.tolist()]
    return Gan(About(form=real.form, detail=recipe.detail, classes=names, shares=shares.tolist(), rows=rows), forger)


def _classes_to_learn(counts: Tensor, real: RealImages) -> Tensor:
    if not counts.any():
        raise InputError("No class has enough images to stand out from the noise. Add images, or raise --epsilon.")
    if hidden := [real.names[label] for label in real.labels.unique().tolist() if not counts[label]]:
        log.warning("These classes have too few images for this epsilon, and are left out: %.300s.", ", ".join(hidden))
    return counts.nonzero()[:, 0]


class _DiscriminatorInputs(Records):
    """Images as the discriminator sees them. As records, they are the real ones."""

    def __init__(self, real: Records, cosines: Cosines, kept: Tensor) -> None:
        self._real, self._cosines, self._kept = real.on(kept.device), cosines, kept
        # What all images have in common would use up the clip. It is learnt from forgeries, which costs no privacy.
        self._usual = torch.zeros(cosines.size, device=kept.device)

    def __len__(self) -> int:
        return len(self._real)

    def take(self, positions: Tensor) -> Batch:
        batch = self._real.take(positions).map(lambda tensor: send(tensor, self._kept.device))
        one_hot = (batch.targets[:, None] == self._kept).float()
        return Batch((self._centred(self._cosines.amplitudes(batch.inputs)), one_hot), one_hot.sum(1))

    def forged(self, images: Tensor, classes: Tensor) -> Batch:
        amplitudes, one_hot = self._cosines.amplitudes(images), (self._kept[classes, None] == self._kept).float()
        self._usual.lerp_(amplitudes.detach().mean(0), 0.01)
        return Batch((self._centred(amplitudes), one_hot), -one_hot.sum(1))

    def _centred(self, amplitudes: Tensor) -> Tensor:
        return GAIN * (amplitudes - self._usual)


class _Trainer:
    def __init__(
        self,
        real: RealImages,
        units: Units,
        mechanism: NoiseMechanism | None,
        kept: Tensor,
        shares: Tensor,
        recipe: Recipe,
        device: torch.device,
        steps: int,
    ) -> None:
        self._units, self._mechanism, self._shares, self._batch = units, mechanism, shares.to(device), recipe.batch
        self._forger = forger = Forger(real.form.shape, recipe.detail, len(kept)).to(device)
        discriminator = Discriminator(forger.cosines.size, recipe.width, len(kept)).to(device)
        self._inputs = _DiscriminatorInputs(real.records, forger.cosines, kept.to(device))
        self._discriminator = Learner(discriminator, logistic_loss, private=mechanism is not None)
        self._clipper = Clipper(self._discriminator, CLIP, micro_batch=2 * recipe.batch)
        if mechanism:
            self._clipper.try_pass(self._inputs, mechanism.usual_sample_size)  # a step would hide a fault of all images
        self._discriminator_optimizer = torch.optim.AdamW(
            discriminator.parameters(), recipe.discriminator_rate, BETAS, weight_decay=recipe.weight_decay, fused=True
        )
        self._generator_optimizer = torch.optim.Adam(forger.parameters(), recipe.generator_rate, BETAS, fused=True)
        # The two circle around the solution, so the generator that is kept is a mean over its last steps.
        self._mean = AveragedModel(forger, multi_avg_fn=get_ema_multi_avg_fn(max(0, 1 - 20 * recipe.turns / steps)))

    def step(self, *, generator_moves: bool) -> None:
        classes = self._some_classes()
        with torch.set_grad_enabled(generator_moves):
            logits = self._forger(classes)
            forged = self._inputs.forged(brightness(logits), classes)
        gradient = self._discriminator_gradient(forged.map(Tensor.detach))
        for name, parameter in self._discriminator.parameters().items():
            parameter.grad = gradient[name]
        self._discriminator_optimizer.step()
        if generator_moves:
            self._generator_optimizer.zero_grad()
            loss = self._discriminator.mean_loss(Batch(forged.inputs, -forged.targets)) + saturation(logits)
            loss.backward(inputs=[*self._forger.parameters()])
            self._generator_optimizer.step()
            self._mean.update_parameters(self._forger)

    def averaged_forger(self) -> Tensors:
        update_bn((self._some_classes() for _ in range(50)), self._mean.module)
        return Tensors(self._mean.module.cpu().state_dict())

    def _discriminator_gradient(self, forged: Batch) -> Tensors:
        if self._mechanism is None:
            real = self._inputs.take(torch.randint(len(self._inputs), (self._batch,)))
            return self._discriminator.gradient(
                self._discriminator.mean_loss(real) + self._discriminator.mean_loss(forged)
            )
        # Forgeries need no noise. They are clipped like the real images, or they would outweigh them.
        on_real = (
            self._clipper.release(self._inputs, self._units, self._mechanism) / self._mechanism.expected_sample_size
        )
        return on_real + self._clipper.together(forged) / len(forged)

    def _some_classes(self) -> Tensor:
        return self._shares.multinomial(self._batch, replacement=True)
