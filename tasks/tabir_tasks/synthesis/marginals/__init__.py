"""The private generator: noisy marginals, measured where the fit is worst, and a model fitted to them."""
