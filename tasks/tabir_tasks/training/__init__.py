"""Trains a model, with local noise, shared noise or none."""
