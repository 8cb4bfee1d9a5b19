from datetime import datetime, timedelta

import pytest

from tests.alerts.conftest import chat, hook, inbox, state_url  # noqa: F401
from throttlewatch.alerts.reading import AlertReader
from throttlewatch.alerts.service import AlertService
from throttlewatch.reports.runs import ReportRunner
from throttlewatch.reports.settings import ReportSettings


class Scheduler:
    """The reports and deliveries of one `serve`, on a clock that the test moves."""

    def __init__(self, store, hook_url, state):
        self.store, self.is_complete, self.service = store, True, None
        self._defaults = {"receivers": {"hook": {"webhook": hook_url}}, "state": state}

    def start(self, time, report=None, **settings):
        """As a new process, with one report named `daily`."""
        self.stop()
        self.now = datetime.fromisoformat(time)
        reports = {"daily": {"at": "0 9 * * *", "to": "hook"} | report} if report else {}
        self.settings = ReportSettings(**self._defaults | {"reports": reports} | settings)
        self.service = AlertService(self.store, self.settings, self.clock)
        self.alerts = AlertReader(self.store, self.settings, self.clock)
        self.runner = ReportRunner(self.store, self.settings, self.alerts, lambda: self.is_complete, self.clock)
        self.run(time)

    def stop(self):
        if self.service:
            self.service.stop()
            self.alerts.state.close()
            self.service = None

    def clock(self):
        return self.now.timestamp()

    def run(self, *times, deliver=True):
        """At each time, and half a minute later."""
        for time in times:
            for seconds in (0, 30):
                self.now = datetime.fromisoformat(time) + timedelta(seconds=seconds)
                if term := self.service.campaign():
                    self.runner.run_due(term)
                for name in self.settings.receivers if deliver else ():
                    self.service.deliver(name)


@pytest.fixture
def scheduler(store, hook, state_url):  # noqa: F811
    yield (scheduler := Scheduler(store, hook.url, state_url))
    scheduler.stop()
