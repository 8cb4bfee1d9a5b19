"""`serve` and an application, as real processes whose clock stands still until the test moves it.

At each step, the process does the background work that has fallen due, and only then answers.
"""

import json
import os
import pkgutil
import socket
import sys
import threading
import time
from contextlib import contextmanager

from throttlewatch.jobs import Jobs

COMMAND = [sys.executable, "-m", "tests.support.shifted"]
VARIABLE = "SHIFTED"
"""JSON: the `port` for steps, the time `now`, and `constants` to change, by their dotted names."""
_NEVER_HANG = ("watching the scheduler", "direct", "watchdog")  # They need neither database.


class Clock:
    def __init__(self, now):
        self.now, self.jobs = now, []

    def __call__(self):
        return self.now

    def advance(self, start, end):
        """Up to `start`, the process was paused. From then on, it sees each second pass."""
        for self.now in [*range(round(start), round(end)), end]:
            for jobs in self.jobs:
                jobs.clock()


class SteppedJobs(Jobs):
    def __init__(self, clock):
        super().__init__(clock)
        self._due = {}
        clock.jobs.append(self)

    def _schedule(self):
        self._due = {job: self.clock() + job.first_after_seconds for job in self.all}

    def bring_forward(self, job, seconds):
        self._due[job] = min(self._due.get(job, 0), self.clock() + seconds)

    def step(self, hanging, again):
        """Jobs with a word of `hanging` in their names are not waited for. With `again`, only that one runs."""
        for job in self.all:
            may_hang = any(word in job.name for word in hanging) and not any(word in job.name for word in _NEVER_HANG)
            if not may_hang:
                job.wait_idle(None)
            if again in job.name if again else self._due[job] <= self.clock():
                self._due[job] = self.clock() + job.every_seconds
                (run := threading.Thread(target=job.run, daemon=True)).start()
                run.join(0.02 if may_hang else None)


def _take_steps(port, clock, work):
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            with listener.accept()[0] as caller, caller.makefile() as lines:
                if line := lines.readline():
                    start, end, *how = json.loads(line)
                    clock.advance(start, end)
                    work(*how)
                    caller.sendall(b".")


def _serve(port, clock):
    from throttlewatch.__main__ import run
    from throttlewatch.health import monitor, reading
    from throttlewatch.server import wiring

    @contextmanager
    def stepped(*arguments, pipeline=wiring.pipeline):
        with pipeline(*arguments, clock, lambda: SteppedJobs(clock)):
            steps = port, clock, lambda *how: [jobs.step(*how) for jobs in clock.jobs]
            threading.Thread(target=_take_steps, args=steps, daemon=True).start()
            yield

    wiring.pipeline = stepped
    # ClickHouse's clock cannot be moved, so it is compared with the real one.
    monitor.StatusReader = lambda store, seconds, _, steady: reading.StatusReader(store, seconds, time.time, steady)
    run()


def _run_application(port, clock, destination, service, refusals):
    from throttlewatch.events.delivery import open_sink
    from throttlewatch.limiter import Limiter, Request

    def flush(hanging, _=None):
        limiter.flush()
        while "sending" not in hanging and not sink.wait_delivered(60):
            pass

    sink, config = open_sink(destination), {"service": service, "policies": {"login": {"limit": "1/hour", "key": "ip"}}}
    limiter = Limiter(config, clock=clock, sink=sink)
    for _ in range(1 + int(refusals)):
        limiter.check(Request(method="POST", path="/login", ip=f"192.0.2.{port % 250}"))
    flush([])
    _take_steps(port, clock, flush)


def _main(port, now, constants):
    for name, value in constants.items():
        module, _, constant = name.rpartition(".")
        owner = pkgutil.resolve_name(f"throttlewatch.{module}")
        getattr(owner, constant)
        setattr(owner, constant, value)
    if sys.argv[1] == "application":
        _run_application(port, Clock(now), *sys.argv[2:])
    else:
        _serve(port, Clock(now))


if __name__ == "__main__":
    _main(**json.loads(os.environ[VARIABLE]))
