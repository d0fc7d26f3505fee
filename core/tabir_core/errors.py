"""Failures that have a message for a person. Anything else is a bug, and keeps its traceback."""


class TabirError(Exception):
    """Its message names the cause and the fix."""


class InputError(TabirError):
    """A file or an option is wrong. Exit status 2."""


class RunError(TabirError):
    """The run could not go on. Exit status 1."""


class ProtocolError(TabirError):
    """A peer sent something that the protocol does not allow."""


class UnfitError(TabirError):
    """A contribution is not finite, or is too large to be summed."""


class BudgetError(TabirError):
    """A release would pass the site's privacy cap."""
