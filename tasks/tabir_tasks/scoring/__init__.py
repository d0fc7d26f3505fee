"""Scores a trained model on the sites' held-out records."""
