"""Differential privacy: secure randomness, accounting, and the noise mechanism of every release."""
