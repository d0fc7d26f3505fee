"""The planned model, as a module that takes a record's values in their own units."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabir_tasks.planned.design import Design
from tabir_tasks.planned.layout import FACTORS, FeatureLayout, codes, hats

# Weights are held to this, so that none can amplify rounding until one record changes another's score.
LARGEST_WEIGHT = 1e4
LARGEST_FACTOR = 4.0
# Scores of a number, in deviations of the label, at which the last stage corrects the prediction.
LINK_KNOTS = torch.tensor([-2.0, -1.0, -0.4, 0.2, 1.0, 2.0, 4.0], dtype=torch.float64)


class PlannedModel(nn.Module):
    """Returns logits, or estimates on the scale of the labels.

    Attributes:
        knots: For each number, the values between which its effect is linear.
        weights: For each feature and output, its part in the score.
        factors: Each column of it is a function of one input column.
        products: For each product, the positions of its two factors.
        label_centre, label_spread: A numeric label is learnt in deviations from its mean.
        link: For a numeric label, what is added to the score at each of `LINK_KNOTS`.
        shares: The noised mean of each column's features, about which its effects are reported.
        share_noise: The deviation of the noise on such a mean, for a number and for a category.
        encoder: Maps what follows a record's columns to features. Without it, the features follow them already.
    """

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=torch.float64))

        self.layout = layout
        self.weights = zeros(layout.width, layout.outputs)
        self.knots = zeros(len(layout.numbers), layout.knots)
        self.factors = zeros(layout.additive, FACTORS if layout.products else 0)
        self.products = zeros(2, layout.products)
        self.label_centre, self.label_spread = zeros(layout.outputs), zeros(layout.outputs)
        self.link = zeros(layout.outputs, len(LINK_KNOTS))
        self.shares, self.share_noise = zeros(layout.additive), zeros(2)
        self.encoder: Callable[[Tensor], Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        layout = self.layout
        values, rest = self.split(inputs)
        if self.encoder:
            rest = self.encoder(rest if inputs.dim() == 2 else inputs)
        scores = self.scores(self.design(values, rest.float()))
        if layout.kind == "number":
            positions, shares = hats(scores, LINK_KNOTS.expand(layout.outputs, -1))
            link = functional.pad(self.link, (0, 1))[torch.arange(layout.outputs)[:, None], positions]
            return self.label_centre + self.label_spread * (scores + (link * shares).sum(-1))
        return functional.pad(scores, (1, 0)) if layout.outputs == 1 else scores

    def split(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the records' values in their columns, and whatever follows those."""
        flat, columns = inputs.flatten(1) if inputs.dim() > 1 else inputs[:, None], len(self.layout.inputs)
        return flat[:, :columns].double(), flat[:, columns:]

    def design(self, values: Tensor, encoded: Tensor) -> Design:
        """Returns the features of records with these values in their columns, and these from the encoder."""
        layout, rows = self.layout, len(values)
        knots, shares = hats(values[:, layout.numbers], self.knots)
        categories = codes(values[:, layout.categories], [layout.inputs[at] for at in layout.categories])
        positions = [
            torch.zeros(rows, 1, dtype=torch.int64),
            (knots + layout.starts(layout.numbers)[:, None]).flatten(1),
            categories + layout.starts(layout.categories),
        ]
        amounts = [values.new_ones(rows, 1), shares.flatten(1), values.new_ones(categories.shape)]
        additive = Design(torch.cat(positions, 1), torch.cat(amounts, 1), layout.additive, encoded)
        if not layout.products:
            return additive
        first, second = self.products.long().clamp(0, FACTORS - 1)
        factors = self.factor_values(additive).float()
        dense = torch.cat([encoded, factors[:, first] * factors[:, second]], 1)
        return Design(additive.positions, additive.values, layout.additive, dense)

    def factor_values(self, design: Design) -> Tensor:
        return design.times(self.factors.clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)).clamp(-LARGEST_FACTOR, LARGEST_FACTOR)

    def scores(self, design: Design) -> Tensor:
        return design.times(self.weights.clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT))

    def residuals(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Returns each label less its prediction. That is minus the gradient of the loss in the scores."""
        if self.layout.kind == "class":
            return (targets[:, None] == torch.arange(self.layout.outputs)).double() - scores.softmax(1)
        labels = targets.double().reshape(scores.shape)
        if self.layout.kind == "yes or no":
            return labels.clamp(0, 1) - scores.sigmoid()
        return ((labels - self.label_centre) / self.label_spread).nan_to_num(0).clamp(-1e6, 1e6) - scores
