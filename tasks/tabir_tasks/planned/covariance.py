"""The coordinator's estimate of the features' covariance, and the whitening that follows from it.

The covariance starts as if the columns were independent, and noised Gram matrices correct it. It is kept in the
coordinates of a prior on the weights, which expects a number's effect to be smooth. A direction whose variance is
below a floor cannot be learnt through the noise. It is whitened less, so it takes little of the clip and moves slowly.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tabir_core.tensors import Tensors
from tabir_tasks.planned.layout import FeatureLayout
from tabir_tasks.planned.whitening import LOW_RANK, MOST_IN_FULL, index_of

# Prior variances, where a column's trend from its lowest knot to its highest has 1.
INTERCEPT, CATEGORY, WIGGLE, ENCODER = 100.0, 0.5, 0.3, 15.0
# The floor, over the noise on a whitened weight; and how much the error of sampling counts beside that noise.
FLOOR, SAMPLING = 10.0, 0.1
# The whitened variances below which a Gram matrix is not read for a direction, and below which it is dropped.
LEAST_MEASURED, LEAST_KEPT = 0.1, 0.002
# No direction is taken to have less variance than this many times what the noise can hide.
HIDDEN = 0.15


class Signal(NamedTuple):
    """How much there is to learn from.

    Attributes:
        rows: The sites' public row counts together.
        over_noise: Those over the deviation that the noise would have if one release had the whole budget.
        curvature: The second derivative of the loss in a score, roughly.
        residual: The residual at which a typical record's gradient is clipped.
    """

    rows: float
    over_noise: float
    curvature: float = 1.0
    residual: float = 1.0

    def noise(self, size: float) -> float:
        """Returns the noise on a whitened weight, up to a constant, where records have this mean squared norm."""
        error = math.sqrt(size / self.over_noise**2 + SAMPLING**2 / self.rows)
        return error * self.residual / self.curvature

    def floor(self, variances: Tensor) -> float:
        """Returns the variance below which a direction is mostly noise. It rises with the number above it."""
        floor = FLOOR * self.noise(1.0)
        for _ in range(10):
            floor = FLOOR * self.noise(float((variances / (variances + floor)).sum()))
        return floor


class Whitened(NamedTuple):
    """A whitening's tensors, and the mean squared norm of a record under it: in all, and in the whitened features."""

    tensors: Tensors
    size: float
    size_in_index: float
    floor: float


@dataclass(frozen=True)
class Covariance:
    """The features' means and covariance, with a prior on their weights.

    Attributes:
        priority: The features of highest priority are whitened together.
        centre, variance, prior: Each feature's mean and variance, and the prior variance of its weight.
        root: A square root of the prior covariance of the weights of the features that are whitened together.
        matrix: The covariance of those features, times `root` on both sides.
    """

    priority: Tensor
    centre: Tensor
    variance: Tensor
    prior: Tensor
    root: Tensor
    matrix: Tensor

    @classmethod
    def independent(cls, layout: FeatureLayout, knots: Tensor, centre: Tensor, squares: dict[int, Tensor]) -> Self:
        """Returns the covariance of independent columns. `squares` has each number's second moments."""
        variance, prior = centre * (1 - centre), torch.full_like(centre, CATEGORY)
        variance[0], prior[0] = 1.0, INTERCEPT
        encoded = layout.encoded_block
        variance[encoded] = max(0.05, 1 - float(centre[encoded].square().sum())) / max(1, layout.encoded)
        prior[encoded] = ENCODER / variance[encoded].sum()
        variance[layout.product_block], prior[layout.product_block] = 1.0, 0.0
        priority = variance.clone()
        priority[0] = priority[layout.additive :] = 2.0
        for at in layout.numbers:
            priority[layout.blocks[at]] = 1.0
        if layout.whitened > MOST_IN_FULL:
            return cls(priority, centre, variance, prior, torch.zeros(0, 0), torch.zeros(0, 0))
        index = index_of(priority, layout.whitened)
        root, matrix = prior[index].sqrt().diag(), variance[index].diag()
        for at, block in layout.blocks.items():
            place = _place(index, block)
            own = index[place] - block.start
            mean = centre[block][own]
            second = squares[at][own][:, own] if at in squares else mean.diag()
            matrix[place, place] = second - mean.outer(mean)
            if at in squares:
                root[place, place] = _root(_smooth_prior(knots[layout.numbers.index(at)])[own][:, own])
        return cls(priority, centre, variance, prior, root, root.T @ matrix @ root)

    @property
    def index(self) -> Tensor:
        return index_of(self.priority, len(self.root))

    def whitened(self, layout: FeatureLayout, signal: Signal) -> Whitened:
        """Returns the whitening under which to release the next Gram matrix or gradients."""
        count = layout.whitened
        index = index_of(self.priority, count)
        tensors = Tensors(priority=self.priority, centre=self.centre)
        if count > MOST_IN_FULL:
            return self._low_rank(tensors, index, signal)
        values, vectors = self._spectrum()
        alone = (self.variance * self.prior).index_fill(0, index, 0)
        floor = signal.floor(torch.cat([values, alone]))
        kept = values / (values + floor)
        tensors["scale"] = (self.prior / (alone + floor)).sqrt().index_fill(0, index, 0) * (alone > 0)
        tensors["left"] = (self.root @ vectors * (kept > LEAST_KEPT) / (values + floor).sqrt()).float()
        tensors["right"] = torch.zeros(count, 0)
        return Whitened(tensors, float(kept.sum() + (alone / (alone + floor)).sum()), float(kept.sum()), floor)

    def measured(self, gram: Tensor, noise: float, floor: float) -> Self:
        """Returns the covariance after a Gram matrix, with `noise` on each entry, of features whitened to `floor`."""
        gram = (gram + gram.T) / 2
        if not self.root.numel():
            return self._measured_low_rank(gram, noise)
        values, vectors = self._spectrum()
        expected = (values / (values + floor)).diag()
        seen = (expected.diag() > LEAST_MEASURED).nonzero()
        # The eigenvalues of the noise lie within this.
        edge = noise * math.sqrt(2 * len(seen))
        found = expected[seen, seen.T] + _denoised((gram - expected)[seen, seen.T], edge)
        own, directions = torch.linalg.eigh(found)
        expected[seen, seen.T] = directions * own.clamp(min=HIDDEN * min(edge, 1)) @ directions.T
        back = vectors * (values + floor).sqrt()
        return replace(self, matrix=back @ expected @ back.T)

    def reweighted(self, factors: Tensor) -> Self:
        """Returns the covariance with each feature's prior variance multiplied by its factor, alike within a column."""
        scale = factors[self.index].sqrt()
        matrix = self.matrix * scale.outer(scale)
        return replace(self, prior=self.prior * factors, root=self.root * scale, matrix=matrix)

    def with_products(self, priors: Tensor) -> Self:
        """Returns the covariance with these prior variances for the products, which are the last features."""
        root, matrix, place = self.root.clone(), self.matrix.clone(), slice(-len(priors), None)
        root[place, place], matrix[place, place] = priors.sqrt().diag(), priors.diag()
        return replace(self, root=root, matrix=matrix)

    def components(self, block: slice) -> tuple[Tensor, Tensor]:
        """Returns the functions of one column that the prior expects to matter most, and their prior variances.

        Each function is a column of weights for all features, and has mean 0 and variance 1.
        """
        place = _place(self.index, block)
        values, vectors = torch.linalg.eigh(self.matrix[place, place])
        order = (values > 1e-3 * values.sum()).nonzero()[:, 0].flip(0)
        functions = torch.zeros(len(self.centre), len(order), dtype=torch.float64)
        functions[self.index[place]] = self.root[place, place] @ vectors[:, order] / values[order].sqrt()
        functions[0] = -self.centre @ functions
        return functions, values[order]

    def _spectrum(self) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(self.matrix)
        return values.clamp(min=0), vectors

    def _low_rank(self, tensors: Tensors, index: Tensor, signal: Signal) -> Whitened:
        """Scales each feature by itself, and then brings the directions that a Gram matrix has shown down to 1."""
        alone = self.variance * self.prior
        floor = signal.floor(alone)
        tensors["scale"] = scale = (self.prior / (alone + floor)).sqrt()
        size = float((alone / (alone + floor)).sum())
        left = right = torch.zeros(len(index), LOW_RANK, dtype=torch.float64)
        if self.matrix.numel():
            right, values = self.matrix[:-1], self.matrix[-1]
            left = scale[index, None] * right * (values.rsqrt() - 1)
            size = max(0.1 * size, size - float((values - 1).sum()))
        return Whitened(Tensors(tensors, left=left.float(), right=right.float()), size, size, floor)

    def _measured_low_rank(self, gram: Tensor, noise: float) -> Self:
        """Keeps the leading eigenvectors in `matrix`, and beneath them their eigenvalues, which are 1 at least."""
        values, vectors = torch.linalg.eigh(gram)
        values, edge = values[-LOW_RANK:], noise * math.sqrt(2 * len(gram))
        # Noise lifts an eigenvalue by a known amount (Baik, Ben Arous and Peche, 2005), and hides any below its edge.
        unlifted = (values + (values.square() - edge**2).clamp(min=0).sqrt()) / 2
        values = torch.where(values > 1.02 * edge, unlifted, 0).clamp(min=1)
        return replace(self, matrix=torch.cat([vectors[:, -LOW_RANK:], values[None]]))


def _place(index: Tensor, block: slice) -> slice:
    """Returns where the features of `block` lie in `index`."""
    return slice(int((index < block.start).sum()), int((index < block.stop).sum()))


def _smooth_prior(knots: Tensor) -> Tensor:
    """Returns the prior covariance of a number's weights: a trend in rank or in value, and smooth departures."""
    used = len(knots.unique())
    rank = torch.linspace(-1, 1, used, dtype=torch.float64)
    value = (2 * (knots[:used] - knots[0]) / (knots[-1] - knots[0])).nan_to_num(0) - 1
    prior = torch.zeros(len(knots) + 1, len(knots) + 1, dtype=torch.float64)
    prior[:used, :used] = (rank.outer(rank) + value.outer(value)) / 2 + WIGGLE * (-(rank[:, None] - rank).abs()).exp()
    prior[-1, -1] = CATEGORY
    return prior


def _root(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return torch.as_tensor(vectors * values.clamp(min=0).sqrt())


def _denoised(matrix: Tensor, edge: float) -> Tensor:
    """Shrinks the eigenvalues of a symmetric matrix that has noise on it. Those past the noise's `edge` shrink less."""
    values, vectors = torch.linalg.eigh(matrix)
    signal_share = max(0.0, 1 - edge**2 / 4 / max(float(values.square().mean()), 1e-300))
    sizes = torch.maximum((values.square() - edge**2).clamp(min=0).sqrt(), values.abs() * signal_share)
    return torch.as_tensor(vectors * (values.sign() * sizes) @ vectors.T)
