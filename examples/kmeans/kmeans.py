"""Private k-means (Lloyd's algorithm with noised sums; Su et al., 2016), as a task of your own."""

import torch

import tabir


class KMeans(tabir.Task):
    """Clusters the rows by their numeric columns, each scaled to run from -1 to 1."""

    def __init__(self, clusters: int = 3, rounds: int = 6):
        self.clusters = clusters
        self.rounds = rounds

    @property
    def numbers(self):
        """The bounds of the columns to cluster by."""
        return {name: column.bounds for name, column in self.columns.items() if column.type in ("number", "integer")}

    def stages(self):
        # A row adds its point and a count of 1, so its norm is at most this.
        sensitivity = (len(self.numbers) + 1) ** 0.5
        return [
            tabir.Stage("finding the clusters", rounds=self.rounds - 1, sensitivity=sensitivity),
            # Only the last round's noise stays in the result, so that round gets more of the budget.
            tabir.Stage("measuring them", rounds=1, cost=4, sensitivity=sensitivity),
        ]

    def initial_state(self):
        centres = 0.1 * torch.randn(self.clusters, len(self.numbers), dtype=torch.float64)
        return {"centres": centres, "sizes": torch.zeros(self.clusters, dtype=torch.float64)}

    def contribute(self, stage, state, row):
        scaled = [(2 * row[name] - low - high) / (high - low) for name, (low, high) in self.numbers.items()]
        point = torch.stack(scaled).nan_to_num(0)  # a gap counts as the middle of the bounds
        nearest = (state["centres"] - point).square().sum(1).argmin()
        member = (torch.arange(self.clusters) == nearest).double()
        return {"points": member[:, None] * point, "sizes": member}

    def update(self, stage, state, sums, noise):
        sizes = sums["sizes"].clamp(min=0)
        means = (sums["points"] / sizes.clamp(min=1)[:, None]).clamp(-1, 1)
        # A cluster that the noise drowns starts again beside the largest one.
        is_seen = sizes > 3 * noise
        beside_largest = means[sizes.argmax()] + 0.1 * torch.eye(*means.shape)
        return {"centres": torch.where(is_seen[:, None], means, beside_largest), "sizes": sizes}

    def report(self, state):
        clusters = []
        for centre, size in zip(state["centres"].tolist(), state["sizes"].tolist(), strict=True):
            cluster = {"rows": round(size)}
            for value, (name, (low, high)) in zip(centre, self.numbers.items(), strict=True):
                cluster[name] = low + (value + 1) / 2 * (high - low)
            clusters.append(cluster)
        return {"Clusters": clusters}
