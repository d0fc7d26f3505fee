"""The model that canaries train: each has a weight to itself, so all of its gradient is in one known place."""

from torch import nn


def build(canaries: int) -> nn.Module:
    weights = nn.Embedding(canaries + 1, 1)  # the last is for the blanks that stand in for canaries left out
    nn.init.zeros_(weights.weight)
    return nn.Sequential(weights, nn.Flatten())
