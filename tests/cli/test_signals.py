"""`serve` stops when it is told to, whatever it is waiting for."""

import subprocess
import sys

import pytest

STUCK = """
import os, signal, threading
from throttlewatch.cli import serve
from throttlewatch.server import wiring

def stop(self):
    threading.Event().wait()

serve._LONGEST_STOP_SECONDS = 0.1
wiring.Monitor.start = lambda self: os.kill(os.getpid(), signal.SIGTERM)
wiring.Monitor.stop = stop
serve.serve(["--only", "ingest", "--port", "0"])
"""


@pytest.mark.long
def test_serve_gives_up_on_a_part_that_does_not_stop(tmp_path, monkeypatch):
    for role in ("INGEST", "VIEWER", "ADMIN"):
        monkeypatch.setenv(f"THROTTLEWATCH_{role}_TOKEN", f"{role}-token")
    ended = subprocess.run([sys.executable, "-c", STUCK], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "stopping took over 0.1 s" in ended.stderr) == (1, True), ended.stderr
