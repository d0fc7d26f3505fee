"""Gradient matching: optimises dummy records until their gradient is the one that was seen.

An attack is an objective, a prior and an optimiser. All restarts go through the model together.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tabir_audit.inversion.evidence import Evidence
from tabir_audit.layers import twice_differentiable
from tabir_audit.smoothing import Softened
from tabir_audit.spaces.space import Space
from tabir_audit.spaces.text import Text
from tabir_core.models.losses import default_loss
from tabir_core.tensors import Tensors

log = logging.getLogger(__name__)

# Multiples of the prior. Restarts take them in turn.
PRIOR_WEIGHTS = (1.0, 3.0, 0.3)
HELD_OUT = 0.03
# For one record. Several need larger steps, to trade places.
RATE = 0.025
SOFTNESS = 0.6
SMALLEST_MISMATCH = 1e-7


@dataclass(frozen=True)
class Reconstruction:
    """The records that one attack found.

    Attributes:
        mismatch: 1 - cosine between their gradient and the one seen. It is the attacker's only measure of success.
        prior_weight: The weight of the prior in the best restart, if the attack has a prior.
    """

    points: Tensor
    mismatch: float
    prior_weight: float | None = None


class Matcher:
    """Searches for `count` records whose gradient matches an update.

    The search has three unknowns. `points` are the records. `pulls` are the logs of their weights in the loss, or
    without labels the gradients of the loss by their outputs. `along` is the logit of how far along the weights' path
    the gradient is taken, for an update of several steps.
    """

    def __init__(self, evidence: Evidence, space: Space, count: int, labels: Tensor | None) -> None:
        self._evidence, self._space, self._count = evidence, space, count
        self._learner, self._device = evidence.learner, evidence.learner.device
        self._labels = None if labels is None else labels.to(self._device)
        self._is_language_model = isinstance(space, Text) and space.is_language_model
        self._seen = self._flat(evidence.gradient)
        self._is_fitted = torch.rand(len(self._seen), device=self._device) > HELD_OUT
        self._is_batched = True

    def cosine(self, restarts: int, iterations: int) -> Reconstruction:
        """Minimises the angle between the gradients, plus a prior, with Adam (Geiping et al., 2020).

        With noise of unknown size on D values, the likeliest records minimise D/2 log(mismatch) + prior. So the prior
        fades as the match improves. Its weight is the one that best predicts values held out of the fit.
        """
        unknowns = self._start(restarts)
        fitted = self._is_fitted
        weights = torch.tensor([PRIOR_WEIGHTS[at % len(PRIOR_WEIGHTS)] for at in range(restarts)], device=self._device)
        rate = RATE * self._count**0.4
        adam = torch.optim.Adam(unknowns.values(), rate, betas=(0.9, 0.99))
        for left in (1 - step / iterations for step in range(iterations)):
            mismatch = self._mismatch(self._gradients(unknowns, SOFTNESS * (left**2 + 0.01)), fitted)
            prior = self._space.prior(unknowns["points"]).sum(1) * 2 / len(self._seen)
            adam.zero_grad()
            ((mismatch + SMALLEST_MISMATCH).log() + weights * prior).sum().backward()
            adam.param_groups[0]["lr"] = rate * left
            for unknown in unknowns.values():
                if unknown.grad is not None:
                    unknown.grad.nan_to_num_(0, 0, 0)
            adam.step()
            with torch.no_grad():
                unknowns["points"].copy_(self._space.constrain(unknowns["points"]))
        return self._best(unknowns, ~fitted if (~fitted).sum() >= 30 else None, weights)

    def l2(self, restarts: int, iterations: int) -> Reconstruction:
        """Minimises the distance between the gradients, with no prior, by L-BFGS (Zhu et al., 2019)."""
        unknowns = self._start(restarts)
        scale = self._seen.square().sum().clamp(min=1e-30)
        for softness in (SOFTNESS / 2, SOFTNESS / 20):
            budget = max(1, iterations // 2)
            lbfgs = torch.optim.LBFGS(
                unknowns.values(), max_iter=budget, max_eval=budget, history_size=30, line_search_fn="strong_wolfe"
            )

            def distance(softness: float = softness, lbfgs: torch.optim.LBFGS = lbfgs) -> Tensor:
                lbfgs.zero_grad()
                total = 1e3 * (self._gradients(unknowns, softness) - self._seen).square().sum() / scale
                total.backward()
                return total.detach()

            lbfgs.step(distance)
        return self._best(unknowns.map(lambda unknown: unknown.detach().nan_to_num(0, 0, 0)), None)

    def assess(self, points: Tensor) -> Reconstruction:
        """Measures the mismatch of points that were found some other way, and so have no labels yet."""
        learner, seen = self._learner, self._evidence.gradient
        matcher = Matcher(self._evidence, self._space, len(points), None)
        nudge = 1e-3 / float(self._seen.norm().clamp(min=1e-30))
        with torch.no_grad():
            before, after = (self._space.predict(learner, learner.weights() - by * seen, points) for by in (0, nudge))
        unknowns = matcher._start(1) | {"points": points[None], "pulls": (before - after)[None]}
        if self._labels is not None:
            # A step along the gradient makes a record's own label likelier.
            kinds = self._labels.unique()
            gains = [_losses(learner.loss, before, kind) - _losses(learner.loss, after, kind) for kind in kinds]
            matcher._labels = kinds[torch.stack(gains).argmax(0)]
            unknowns["pulls"] = points.new_zeros(1, len(points))
        return matcher._best(Tensors(unknowns), None)

    def _start(self, restarts: int) -> Tensors:
        points = self._space.start(restarts, self._count).to(self._device)
        pulls = points.new_zeros(restarts, self._count)
        unknowns = Tensors(points=points, pulls=pulls, along=points.new_zeros(restarts))
        if self._labels is None and not self._is_language_model:
            # Whatever the loss, a record adds the gradient of its outputs times some vector. Start from the one
            # that best explains what was seen.
            with twice_differentiable(self._learner.module):
                outputs = self._space.predict(self._learner, {}, points[0])
            pulls = torch.zeros_like(outputs, requires_grad=True)
            found = _differentiable_gradient((outputs * pulls).sum(), self._learner.parameters())
            (best,) = torch.autograd.grad(torch.cat([g.flatten() for g in found.values()]) @ self._seen, pulls)
            spread = 1.0 if self._count > 1 else 0.0
            unknowns["pulls"] = best.sign() + spread * torch.randn(restarts, *best.shape, device=self._device)
        return unknowns.map(Tensor.requires_grad_)

    def _loss(self, weights: dict[str, Tensor], unknowns: dict[str, Tensor], softness: float) -> Tensor:
        space, points, pulls = self._space, unknowns["points"], unknowns["pulls"]
        with Softened(softness):
            outputs = space.predict(self._learner, weights, points)
        if isinstance(space, Text) and space.is_language_model:
            losses = space.language_losses(outputs, points)
        elif self._labels is not None:
            losses = self._learner.loss(outputs, self._labels)
        else:
            return (outputs * pulls).sum() / self._count
        is_even = self._evidence.is_even and self._count == self._evidence.records
        return losses.mean() if is_even or losses.dim() != 1 else (losses * pulls.exp()).mean()

    def _gradients(self, unknowns: Tensors, softness: float) -> Tensor:
        """Returns a flat gradient for each restart. Several steps count as one, taken on the way (Zhu et al., 2023)."""
        start, travel = self._learner.weights(), self._evidence.travel

        def weights_at(along: Tensor) -> dict[str, Tensor]:
            return {name: w + along.sigmoid() * travel[name] for name, w in start.items()} if travel else dict(start)

        def batched(own: dict[str, Tensor]) -> Tensor:
            return self._as_seen(torch.func.grad(self._loss)(weights_at(own["along"]), own, softness))

        def singly(own: dict[str, Tensor]) -> Tensor:
            weights = {
                name: w if w.requires_grad else w.detach().requires_grad_()
                for name, w in weights_at(own["along"]).items()
            }
            return self._as_seen(_differentiable_gradient(self._loss(weights, own, softness), weights))

        restarts = len(unknowns["along"])
        with twice_differentiable(self._learner.module):
            if self._is_batched and restarts > 1:
                try:
                    gradients: Tensor = torch.vmap(batched)(dict(unknowns))
                    return gradients
                except RuntimeError as error:
                    log.debug("Restarts go one at a time, since the model does not run under vmap: %s", error)
                    self._is_batched = False
            return torch.stack([singly({n: u[at] for n, u in unknowns.items()}) for at in range(restarts)])

    def _as_seen(self, gradient: dict[str, Tensor]) -> Tensor:
        if self._evidence.signs_only:
            gradient = {name: g / (g.abs() + 0.3 * g.detach().abs().mean() + 1e-12) for name, g in gradient.items()}
        return self._flat(gradient)

    def _flat(self, gradient: dict[str, Tensor]) -> Tensor:
        return torch.cat([gradient[name].flatten() for name in self._evidence.gradient])

    def _mismatch(self, gradients: Tensor, where: Tensor | None) -> Tensor:
        found, seen = (gradients, self._seen) if where is None else (gradients * where, self._seen * where)
        # Half the squared distance of unit vectors is 1 - cosine, and keeps its precision near zero.
        apart = found / (found.norm(dim=1, keepdim=True) + 1e-30) - seen / (seen.norm() + 1e-30)
        return torch.sum(apart.square(), 1) / 2

    def _best(self, unknowns: Tensors, where: Tensor | None, weights: Tensor | None = None) -> Reconstruction:
        settled = Tensors(unknowns.map(Tensor.detach) | {"points": self._space.settle(unknowns["points"].detach())})
        gradients = self._gradients(settled, 0).detach()
        at = int(self._mismatch(gradients, where).nan_to_num(math.inf).argmin())
        mismatch = float(self._mismatch(gradients, None)[at].nan_to_num(2))
        prior_weight = None if weights is None else round(float(weights[at]), 3)
        return Reconstruction(settled["points"][at].cpu(), mismatch, prior_weight)


def _differentiable_gradient(loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a gradient that can be differentiated again, with zeros for the weights that the loss did not use."""
    tensors = list(weights.values())
    found = torch.autograd.grad(loss, tensors, create_graph=True, allow_unused=True, materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def _losses(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, label: Tensor) -> Tensor:
    if loss is default_loss:
        return loss(outputs, label.expand(len(outputs)))
    return torch.stack([loss(output, label[None]).mean() for output in outputs.split(1)])
