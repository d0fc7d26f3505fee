"""Runs a task of the user's own, which is a subclass of `tabir.Task`."""
