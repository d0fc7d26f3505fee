"""A Flower client, as it would be written for Flower. Only `make_client` is for Tabir."""

import torch
from flwr.client import NumPyClient
from torch import nn
from torch.utils.data import DataLoader


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


class DigitsClient(NumPyClient):
    def __init__(self, loader):
        self.net, self.loader = build(), loader

    def fit(self, parameters, config):
        self.net.load_state_dict(dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True)))
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.2)
        for images, labels in self.loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(images), labels).backward()
            optimizer.step()
        return [tensor.numpy() for tensor in self.net.state_dict().values()], len(self.loader.dataset), {}


def make_client(dataset):
    return DigitsClient(DataLoader(dataset, batch_size=16, shuffle=True))
