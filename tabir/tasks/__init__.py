"""Turns a job's names into code: its task's two halves, its strategy and its aggregation method."""
