"""The errors that Tabir reports to the user as a message. Any other exception is a bug, and keeps its traceback."""

from tabir_core.text import escape_controls


class TabirError(Exception):
    """The base class of Tabir's errors. The message names the cause and the fix, with control characters escaped.

    Attributes:
        exit_status: The status with which the `tabir` command exits after this error.
    """

    exit_status = 1

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class InputError(TabirError):
    """A file or an option is wrong. The command exits with status 2."""

    exit_status = 2


class RunError(TabirError):
    """The run could not continue. The command exits with status 1."""


class FinalRunError(RunError):
    """The run failed, and restarting this site cannot help. Exit status 3 tells a service manager so."""

    exit_status = 3


class ProtocolError(TabirError):
    """A peer sent something that the protocol does not allow."""


class UnfitError(TabirError):
    """A site's contribution is not finite, or is too large to be summed."""


class BudgetError(TabirError):
    """A release would exceed the job's privacy budget or the site's cap."""
