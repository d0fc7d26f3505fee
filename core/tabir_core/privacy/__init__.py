"""Differential privacy: secure randomness, accounting, and the gate that every release passes."""
