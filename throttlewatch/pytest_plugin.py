"""Loaded by pytest wherever the package is installed. It keeps a run apart from the machine's own application.

It imports the limiter only for a test that asks for `rate_limits`.
"""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from throttlewatch.events import Attempt, Event, Rejection

_SPOOL = "THROTTLEWATCH_SPOOL_DIR"
_runs: dict[pytest.Config, tuple[pytest.MonkeyPatch, Path]] = {}
_tests = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py can import the application."""
    environment, directory = pytest.MonkeyPatch(), Path(tempfile.mkdtemp(prefix="throttlewatch-pytest-"))
    _runs[early_config] = environment, directory
    early_config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    early_config.add_cleanup(environment.undo)
    early_config.add_cleanup(_close_limiters)
    (directory / "began").touch()  # On the clock that stamps the application's files.
    environment.setenv("THROTTLEWATCH_PYTEST_RUN", str((directory / "began").stat().st_mtime))
    environment.setenv(_SPOOL, str(directory / "run"))
    environment.delenv("PYTEST_CURRENT_TEST", raising=False)


def pytest_collection_finish(session: pytest.Session) -> None:
    """So far the variables are the machine's, or from its `.env`. One that is set from here on is a test's own."""
    for name in ("EVENTS", "OVERRIDES", "STORE") if session.config in _runs else ():
        if os.environ.get(variable := f"THROTTLEWATCH_LIMITS__{name}", "").lower() not in ("", "off", "host", "memory"):
            _runs[session.config][0].delenv(variable)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A server that a test starts has counters and quotas of its own, unless the tests have chosen a spool."""
    if item.config in _runs and Path(os.environ.get(_SPOOL, "")).parent == (directory := _runs[item.config][1]):
        os.environ[_SPOOL] = str(directory / str(next(_tests)))


def _close_limiters() -> None:
    """Now, or at exit they would write to the machine's spool."""
    if lifecycle := sys.modules.get("throttlewatch.limiter.lifecycle"):
        lifecycle.close_all()


class RateLimits:
    """The clock of every limiter in the test's process, and their events. Time stands still until it is moved."""

    def __init__(self) -> None:
        self.now = time.time()
        """Epoch seconds."""
        self._events: list[Event] = []
        self._runtimes: list[Any] = []

    def advance(self, seconds: float) -> None:
        self.now += seconds

    @property
    def events(self) -> list[Event]:
        for runtime in self._runtimes:
            runtime.flush()
        return list(self._events)

    @property
    def rejections(self) -> list[Rejection]:
        from throttlewatch.events import Rejection

        return [event for event in self.events if isinstance(event, Rejection)]

    @property
    def attempts(self) -> list[Attempt]:
        from throttlewatch.events import Attempt

        return [event for event in self.events if isinstance(event, Attempt)]

    def send(self, events: Sequence[Event]) -> None:
        self._events += events

    def dropped(self) -> tuple[int, int]:
        return 0, 0

    def close(self) -> None:
        pass


@pytest.fixture
def rate_limits() -> Iterator[RateLimits]:
    """Gives every Throttlewatch limiter empty counters and a clock that the test moves, and records their events."""
    from throttlewatch.limiter import isolation, lifecycle

    def take_over(runtime: Any) -> None:
        stack.enter_context(runtime.under_test(lambda: limits.now, limits))
        limits._runtimes.append(runtime)

    limits = RateLimits()
    with ExitStack() as stack:
        for runtime in lifecycle.enrolled():
            take_over(runtime)
        isolation.on_new_runtime.append(take_over)
        stack.callback(isolation.on_new_runtime.remove, take_over)
        yield limits
