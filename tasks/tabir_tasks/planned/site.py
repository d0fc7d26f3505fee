"""A site's side of planned training: the five kinds of sum. A record moves each by at most 1, whatever is broadcast."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tabir_core.data.records import Batch, Records, TensorRecords
from tabir_core.data.units import Units
from tabir_core.models.learner import Learner
from tabir_core.privacy.mechanism import NoiseMechanism
from tabir_core.privacy.plan import PrivacyPlan
from tabir_core.task import SiteTask
from tabir_core.tensors import Tensors, tensors_hash, unpack
from tabir_tasks.planned import stages
from tabir_tasks.planned.design import Design
from tabir_tasks.planned.layout import codes, hats
from tabir_tasks.planned.model import PlannedModel
from tabir_tasks.planned.whitening import Whitening

# Scores nearer than this count as tied.
TIE = 0.01
# A smaller residual is clipped as if it were this, so that long features cannot scale rounding up to a whole gradient.
LEAST_RESIDUAL = 2e-3


class PlannedSite(SiteTask):
    """It keeps its records' features between rounds, for as long as the broadcast leaves them the same."""

    def __init__(
        self,
        records: Records,
        learner: Learner,
        model: PlannedModel,
        plan: PrivacyPlan,
        save: Callable[[Mapping[str, Tensor], Path], None],
    ) -> None:
        self._learner, self._model, self._plan, self._save = learner, model, plan, save
        self._layout = model.layout
        self._units = Units(records, by_person=plan.guarantee is not None)
        self.rows = len(self._units)
        self._designs: dict[str, Design] = {}
        self._lengths: dict[str, Tensor] = {}
        batch = _whole(records, len(model.layout.inputs) + model.layout.encoded)
        self._values, encoded = model.split(batch.inputs)
        self._encoded = encoded.float()
        self._targets = batch.targets.double().reshape(len(records), len(model.layout.labels))

    @torch.no_grad()
    def contribute(
        self, broadcast: Tensors, state: Tensors | None, round_number: int, mechanism: NoiseMechanism | None
    ) -> tuple[Tensors, Tensors]:
        given = unpack(broadcast, "weights", "whitening", "round")
        self._learner.write(given)
        compute = {
            stages.DISTRIBUTIONS: self._distributions,
            stages.CORRELATIONS: self._correlations,
            stages.FIRST_FIT: self._gradient,
            stages.INTERACTIONS: self._interactions,
            stages.CORRELATIONS_AGAIN: self._correlations,
            stages.FIT: self._gradient,
            stages.CALIBRATION: self._calibration,
        }[self._plan.stage_of(round_number).name]
        sums = compute(given)
        return mechanism.release(sums, sensitivity=1.0) if mechanism else sums, Tensors()

    def save(self, result: Mapping[str, Tensor], folder: Path) -> None:
        self._save(result, folder)

    def _distributions(self, given: Mapping[str, Tensors]) -> Tensors:
        """Counts each number on its grid, and each category. Also sums the encoder's features, of norm 1 at most."""
        values, encoded, targets = self._values, self._encoded, self._targets
        variables, everything = [*self._layout.inputs, *self._layout.labels], torch.cat([values, targets], 1)
        numbers = [at for at, variable in enumerate(variables) if not variable.categories]
        categories = [at for at, variable in enumerate(variables) if variable.categories]
        grids, portions = given["round"]["grids"], self._units.portions[:, None]

        points, shares = hats(everything[:, numbers], grids)
        points += (grids.shape[1] + 1) * torch.arange(len(numbers))[:, None]
        on_grids = _counted(points, shares * portions[..., None], len(numbers) * (grids.shape[1] + 1))

        found = codes(everything[:, categories], [variables[at] for at in categories])
        widths = torch.tensor([variables[at].categories + 1 for at in categories], dtype=torch.int64)
        by_category = _counted(found + widths.cumsum(0) - widths, portions.expand_as(found), int(widths.sum()))

        summed = sum(
            (own.T @ part.double())[0] for own, part in zip(portions.split(512), encoded.split(512), strict=True)
        )
        sums = Tensors(
            numbers=on_grids, categories=by_category, encoded=stages.ENCODER_WEIGHT * torch.as_tensor(summed)
        )
        return sums / stages.distributions_norm(self._layout)

    def _correlations(self, given: Mapping[str, Tensors]) -> Tensors:
        """Sums the outer product of each record's whitened features with themselves."""
        whitening, clip = Whitening.of(given["whitening"]), _clip(given)
        gram = torch.zeros(len(whitening.index), len(whitening.index), dtype=torch.float64)
        for rows, chunk in self._design().chunks(len(gram)):
            whitened = whitening.of_rows(chunk)
            whitened *= (self._clipped(whitened.square().sum(1), clip) * self._units.portions[rows]).sqrt()[:, None]
            gram.addmm_(whitened.T, whitened)
        return Tensors(gram=gram)

    def _gradient(self, given: Mapping[str, Tensors]) -> Tensors:
        """Sums the clipped gradients in whitened coordinates, and counts the records that were clipped."""
        design, whitening, clip = self._design(), Whitening.of(given["whitening"]), _clip(given)
        if (key := tensors_hash(given["whitening"])) not in self._lengths:
            # With a length of 0 a residual of any size would count, and rounding would decide the sum.
            self._lengths = {key: whitening.lengths(design).clamp(min=stages.LEAST_CLIP)}
        residuals = self._residuals(self._model.scores(design))
        norms = residuals.norm(dim=1).clamp(min=LEAST_RESIDUAL) * self._lengths[key]
        weights = self._clipped(norms, clip) * self._units.portions
        gradient_share, count_share = stages.gradient_shares(self._layout)
        # The count rises smoothly, so that rounding cannot tip a record over.
        count = (norms / clip - 0.5).clamp(0, 1) @ self._units.portions
        gradient = whitening.gradient(design, residuals * weights[:, None])
        return Tensors(gradient=gradient_share * gradient, clipped=count_share * count)

    def _interactions(self, given: Mapping[str, Tensors]) -> Tensors:
        """Sums the residual along one direction of the outputs, times each product of two factors."""
        design = self._design()
        residuals = self._residuals(self._model.scores(design)) @ given["round"]["direction"].clamp(-1, 1)
        factors = self._model.factor_values(design)
        weights = self._clipped(residuals.abs() * factors.square().sum(1), _clip(given)) * self._units.portions
        return Tensors(products=factors.T @ (factors * (residuals * weights)[:, None]))

    def _calibration(self, given: Mapping[str, Tensors]) -> Tensors:
        """Counts the scores on a grid, and sums their residuals there."""
        scores = self._model.scores(self._design())
        residuals, portions = self._residuals(scores), self._units.portions[:, None]
        by_class = torch.zeros(0, dtype=torch.float64)
        if self._layout.kind == "class":
            by_class = (portions * residuals).sum(0) * stages.BY_CLASS_WEIGHT
            scores, residuals, in_top_two = _margins(scores, self._targets)
            portions = portions * in_top_two
        elif self._layout.kind == "number":
            residuals = (residuals / _clip(given)).clamp(-1, 1)
        grids = given["round"]["grids"]
        # Points that lie apart keep a record's place from turning on the last bits of its score.
        points, shares = hats(scores, grids.clamp(-50, 50).sort(1).values + 1e-2 * torch.arange(grids.shape[1]))
        points += grids.shape[1] * torch.arange(len(grids))[:, None]
        shares = shares * portions[..., None]
        sums = Tensors(
            counts=stages.COUNT_WEIGHT * _counted(points, shares, grids.numel()),
            residuals=_counted(points, shares * residuals[..., None], grids.numel()),
            by_class=by_class,
        )
        return sums / stages.calibration_norm(self._layout)

    def _design(self) -> Design:
        model = self._model
        key = tensors_hash({"knots": model.knots, "factors": model.factors, "products": model.products})
        if key not in self._designs:
            self._designs, self._lengths = {}, {}
            self._designs[key] = model.design(self._values, self._encoded)
        return self._designs[key]

    def _residuals(self, scores: Tensor) -> Tensor:
        targets = self._targets
        return self._model.residuals(scores, targets[:, 0] if self._layout.kind == "class" else targets)

    def _clipped(self, norms: Tensor, clip: float) -> Tensor:
        """Returns the factors that bring these norms, in units of `clip`, to 1 at most. With DP off none is cut."""
        return 1 / norms.clamp(min=clip) if self._plan.guarantee else torch.full_like(norms, 1 / clip)


def _whole(records: Records, width: int) -> Batch:
    """Returns all the records as one batch, with no copy where they are floats already."""
    if not len(records):
        return Batch(torch.zeros(0, width), torch.zeros(0))
    if isinstance(records, TensorRecords) and records.inputs.is_floating_point():
        return Batch(records.inputs, records.targets)
    return records.take(torch.arange(len(records)))


def _clip(given: Mapping[str, Tensors]) -> float:
    return max(stages.LEAST_CLIP, float(given["round"]["clip"]))


def _counted(positions: Tensor, amounts: Tensor, size: int) -> Tensor:
    return torch.zeros(size, dtype=torch.float64).index_add_(0, positions.flatten(), amounts.flatten())


def _margins(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the lead of the likeliest class over the second, its residual, and 1 if either is the true class.

    Between those two the model is a logistic regression on the lead. Rounding could decide a tie in their order,
    so a record fades out as it nears one.
    """
    best, classes = scores.topk(3, dim=1)
    lead = best[:, :1] - best[:, 1:2]
    fading = (best.diff(dim=1).abs().amin(1, keepdim=True) / TIE).clamp(max=1)
    counts = (classes[:, :2] == targets).any(1, keepdim=True) * fading
    return lead, (classes[:, :1] == targets).double() - lead.sigmoid(), counts
