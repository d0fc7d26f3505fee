"""Gradient inversion: records rebuilt from what a coordinator saw. Only `scoring` sees the true ones."""
