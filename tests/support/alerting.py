"""A webhook on loopback, and an alert service on a clock that the test moves."""

import itertools
import json
import threading
from dataclasses import dataclass
from datetime import timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.events import NOON, rejection, snapshot
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat
from throttlewatch.state.people_records import Actor


def at(minutes=0, seconds=0):
    return NOON + timedelta(minutes=minutes, seconds=seconds)


def responder(name="on call"):
    return Actor(name, "responder", "token")


@dataclass
class Call:
    path: str
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Hook(ThreadingHTTPServer):
    """Records calls. `answers` holds the next `(status, headers)` to give, or "hang"; after those it answers 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.answers, self.released = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def messages(self, rule=None):
        return [call.json for call in self.calls if rule in (None, call.json["groupLabels"]["alertname"])]

    def heard(self, rule=None):
        """`(status, rule)` of each message."""
        return [(message["status"], message["groupLabels"]["alertname"]) for message in self.messages(rule)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.pop(0) if self.server.answers else (200, {})
        self.server.calls.append(Call(self.path, self.headers, body))
        if answer == "hang":
            self.server.released.wait()
            return
        self.send_response(answer[0])
        for name, value in {"Content-Length": "2", **answer[1]}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"ok")

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Watch:
    """Times are minutes and seconds after noon."""

    def __init__(self, store, hook, state=None):
        self.store, self.hook, self.now, self.service = store, hook, NOON, None
        self.state_url = state
        self.rules_file = store.data / "rules.yaml"
        self._seq = itertools.count(10**9)
        self.start()

    def start(self, rules=None, **settings):
        """Replace the service with a new one, which has only what is on disk to go by."""
        if self.service:
            self.stop()
        if rules is not None:
            self.rules_file.write_text(rules)
        defaults = {"receivers": {"soc": {"webhook": self.hook.url}}, "state": self.state_url}
        self.settings = AlertSettings(
            rules=self.rules_file if self.rules_file.exists() else None, **defaults | settings
        )
        self.service = AlertService(self.store, self.settings, self.clock)
        self.alert_api = AlertApi(self.store, self.settings, self.clock)
        self.service.campaign()

    def stop(self):
        self.service.stop()
        self.alert_api.state.close()

    def clock(self):
        return self.now.timestamp()

    def write(self, events, origin="live"):
        assert EventWriter(self.store).write_events(events, origin).stored == len(events)

    def refuse(self, count, minutes=0, every=0.1, origin="live", **fields):
        """`{n}` in a value is the refusal's number."""
        numbered = ({name: value.replace("{n}", str(n)) for name, value in fields.items()} for n in range(count))
        self.write([rejection(ts=at(minutes, n * every), **own) for n, own in enumerate(numbered)], origin)

    def traffic(self, percentages, first=0, origin="live", **fields):
        """100 requests in each minute."""
        counts = enumerate(percentages, first)
        self.write(
            [snapshot(ts=at(n), seconds=60, requests=100, rejected=count, **fields) for n, count in counts], origin
        )

    def beat(self, minutes, seconds=0, source="test", service="shop", **fields):
        time = at(minutes, seconds)
        self.write([Heartbeat(1, source, next(self._seq), time, service, time, **fields)])

    def run(self, minutes, seconds=5, beat=False):
        """Evaluate and deliver at that time. With `beat`, the source has just vouched for the minute before."""
        if beat:
            self.beat(minutes)
        self.now = at(minutes, seconds)
        went_well = self.service.evaluate()
        self.deliver()
        return went_well

    def deliver(self):
        self.service.campaign()
        self.service.report_own_faults()
        for name in self.settings.receivers:
            self.service.deliver(name)
            self.service.direct.deliver(name)

    def firing(self):
        return sorted(alert.rule for alert in self.alert_api.firing())

    def alerts(self, rule):
        return self.alert_api.alerts(at(-100_000), at(100_000), {"rule": rule})[::-1]
