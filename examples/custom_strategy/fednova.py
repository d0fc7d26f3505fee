"""FedNova (Wang et al., 2020): a site that takes more steps should not pull the model further."""

import tabir


class FedNova(tabir.Strategy):
    def __init__(self, momentum: float = 0.0):
        self.momentum = momentum  # the same as training.momentum

    def contribute(self, local, result):
        # How many times one gradient counts in the update: with no momentum, the number of steps.
        rho, steps = self.momentum, result.steps
        length = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return {"direction": (result.weights - local.start) / length, "length": tabir.Tensors.scalar(length)}, {}

    def apply(self, weights, state, aggregate):
        return weights + float(aggregate.mean["length"]) * aggregate.mean["direction"], state
