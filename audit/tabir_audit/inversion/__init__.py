"""Gradient inversion: rebuilds records from what a coordinator saw. Only `scoring` sees the true ones."""
