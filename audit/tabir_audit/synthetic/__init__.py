"""Audits a synthetic table, whichever tool made it: how like the real rows it is, and what it gives away."""
