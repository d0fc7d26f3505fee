"""One site of five trains on wrong labels and loud images. That ruins FedAvg, but not the robust strategies."""

from sklearn.datasets import load_digits

import tabir

JOB = {
    "model": {"factory": "linear"},
    "training": {"rounds": 15, "learning_rate": 1.0},
    "federation": {"sites": 5},
    "privacy": {"mode": "off"},
    "aggregation": {"method": "plain"},
}

x, y = load_digits(return_X_y=True)
*honest, test = ((x[part::6] / 16, y[part::6]) for part in range(5))
poisoned = (20 * x[5::6] / 16, (y[5::6] + 1) % 10)

for name in ("fedavg", "median", "trimmed_mean"):
    result = tabir.simulate(JOB, [*honest, poisoned], test=test, overrides={"strategy.name": name})
    print(f"{name:13} accuracy {result.summary.metrics['accuracy']:.2f}")
