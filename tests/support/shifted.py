"""`serve` and an application, as real processes on a clock that the test moves.

The file named by SHIFT_FILE holds the seconds to add to the real time.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

COMMAND = [sys.executable, "-m", "tests.support.shifted"]


class ShiftedClock:
    def __init__(self, path, seconds=0):
        self.path, self.seconds = path, 0
        self.advance(seconds)

    def advance(self, seconds):
        self.seconds += seconds
        self.path.with_suffix(".new").write_text(str(self.seconds))
        self.path.with_suffix(".new").replace(self.path)

    def __call__(self):
        return time.time() + self.seconds


def application(deployment, destination, clock, service="shop", refusals=5):
    """A limiter that refuses so many requests, and then only sends heartbeats."""
    from tests.support.deployment import INGEST_TOKEN  # Not at the top, where each child would load it too.
    from tests.support.services import ROOT, Process

    environment = {"SHIFT_FILE": str(clock.path), "THROTTLEWATCH_INGEST_TOKEN": INGEST_TOKEN}
    command = [*COMMAND, "application", destination, service, refusals]
    deployment.sent += refusals
    log = deployment.directory / f"application-{deployment.sent}.log"
    return deployment.cleanup.enter_context(Process(command, log, env=environment, cwd=ROOT))


def _clock():
    return time.time() + float(Path(os.environ["SHIFT_FILE"]).read_text())


def _run_application(destination, service, refusals):
    from throttlewatch.limiter import Limiter, Request

    policies = {"login": {"limit": "1/day", "key": "ip"}}
    with Limiter({"service": service, "events": destination, "policies": policies}, clock=_clock) as limiter:
        for _ in range(1 + int(refusals)):
            limiter.check(Request(method="POST", path="/login", ip=f"192.0.2.{os.getpid() % 250}"))
        signal.pause()


if __name__ == "__main__":
    if sys.argv[1] == "application":
        _run_application(*sys.argv[2:])
    else:
        from throttlewatch.__main__ import run
        from throttlewatch.server import wiring

        wiring.pipeline = partial(wiring.pipeline, clock=_clock)
        run()
