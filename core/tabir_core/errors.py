"""Failures that have a message for a person. Anything else is a bug, and keeps its traceback."""

from tabir_core.text import escape_controls


class TabirError(Exception):
    """Its message names the cause and the fix."""

    exit_status = 1

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class InputError(TabirError):
    """A file or an option is wrong."""

    exit_status = 2


class RunError(TabirError):
    """The run could not go on."""


class FinalRunError(RunError):
    """The run failed, and starting this site again cannot help. A service manager tells so by the exit status."""

    exit_status = 3


class ProtocolError(TabirError):
    """A peer sent something that the protocol does not allow."""


class UnfitError(TabirError):
    """A contribution is not finite, or is too large to be summed."""


class BudgetError(TabirError):
    """A release would pass the site's privacy cap."""
