"""The command line: in this process where that is enough, and as real processes where it is not."""

import io
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from tabir.cli import main

TABIR = [sys.executable, "-m", "tabir"]


@dataclass
class Result:
    status: int
    out: str
    err: str


def tabir(*arguments):
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with mock.patch("sys.argv", ["tabir", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Result(stop.code, out.getvalue(), err.getvalue())
        finally:
            signal.signal(signal.SIGTERM, handler)
    raise AssertionError("the command did not exit")


def repeated(option, values):
    return [part for value in values for part in (option, value)]


@contextmanager
def processes():
    """Yields `start(*arguments)`. Whatever is still running at the end is killed."""
    started = []

    def start(*arguments, **options):
        command = [*TABIR, *map(str, arguments)]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        )
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()
            process.stdout.close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found
