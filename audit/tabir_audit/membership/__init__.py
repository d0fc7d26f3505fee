"""Membership inference: tells from the final model whether a record was trained on."""
