"""Attacks on what a job lets out, and their scoring. They are for auditing one's own records."""
