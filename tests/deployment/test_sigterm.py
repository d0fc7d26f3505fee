"""Wherever SIGTERM's exception lands, the process ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import signal, threading
from tabir.cli import terminal

terminal.STOP_SECONDS = {seconds}
held = threading.Lock()
held.acquire()

class Finalised:
    def __init__(self, action):
        self.action = action
    def __del__(self):
        self.action()

def stop():
    signal.raise_signal(signal.SIGTERM)

with terminal.reporting(), terminal.stoppable:
    {body}
"""


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        pytest.param("channel = Finalised(held.acquire); stop()", 600, id="a finaliser waits for a lock"),
        pytest.param("threading.Thread(target=held.acquire).start(); stop()", 0.2, id="a thread never ends"),
        pytest.param("Finalised(stop); held.acquire()", 0.2, id="a finaliser swallows the exception"),
    ],
)
def test_the_process_ends_with_the_signals_status(body, seconds):
    program = PROGRAM.format(body=body, seconds=seconds)
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).returncode == 143
