"""A webhook on loopback, and an alert service on a clock that the test moves."""

import itertools
import json
import threading
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from tests.support.events import NOON, rejection, snapshot
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.evaluation.episodes import fold
from throttlewatch.alerts.evaluation.explaining import carry_acknowledgements
from throttlewatch.alerts.incidents.grouping import group
from throttlewatch.alerts.incidents.sentences import unexplained
from throttlewatch.alerts.paging.queueing import enqueue_alerts
from throttlewatch.alerts.rules.rule import Breach
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat
from throttlewatch.state.people_records import Actor
from throttlewatch.state.tables import alerts
from throttlewatch.times import MINUTE_MS, to_milliseconds

also_on_postgresql = pytest.mark.parametrize(
    "state_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)], indirect=True
)


def at(minutes=0, seconds=0):
    return NOON + timedelta(minutes=minutes, seconds=seconds)


def responder(name="on call"):
    return Actor(name, "responder", "token")


@dataclass
class Call:
    path: str
    headers: Message
    body: bytes
    answer: object

    @property
    def json(self):
        return json.loads(self.body)


class Hook(ThreadingHTTPServer):
    """Records calls. `answers` holds the next `(status, headers)` to give, "hang" or "trickle"; then it answers 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.answers, self.released = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def keys(self):
        return [call.headers["Idempotency-Key"] for call in self.calls]

    def messages(self, rule=None):
        return [call.json for call in self.calls if rule in (None, call.json["groupLabels"]["alertname"])]

    def heard(self, rule=None):
        """`(status, rule)` of each message."""
        return [(message["status"], message["groupLabels"]["alertname"]) for message in self.messages(rule)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.pop(0) if self.server.answers else (200, {})
        self.server.calls.append(Call(self.path, self.headers, body, answer))
        if answer == "hang":
            self.server.released.wait()
            return
        if answer == "trickle":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not self.server.released.wait(0.5):
                    self.wfile.write(b"a")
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
        self._seq, self._batch = itertools.count(10**9), None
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
        if self._batch is not None and origin == "live":
            self._batch += events
        else:
            assert EventWriter(self.store).write_events(events, origin).stored == len(events)

    @contextmanager
    def one_insert(self):
        """The block's live events are stored together, at its end."""
        self._batch = []
        yield
        events, self._batch = self._batch, None
        self.write(events)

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


class Pager(Watch):
    """For what happens once there is an alert. It is told of breaches, so it needs no ClickHouse."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._breaches, self._findings = [], {}

    def breach(self, client="acme", minutes=0, value=101, finding=None):
        """As that many refusals in ten seconds are: it fires at their end, and resolves 65 minutes after they began."""
        self.breach_of("client-throttles", {"client": client}, minutes + 1 / 6, minutes + 60, value, finding)

    def breach_of(self, rule, labels, first_minute, last_minute, value, finding=None):
        since, until = (to_milliseconds(at(minute)) for minute in (first_minute, last_minute))
        self._breaches.append((rule, Breach(tuple(sorted(labels.items())), since, until, since, value)))
        self._findings[rule, *sorted(labels.items())] = finding or unexplained(rule, *labels.values())

    def run(self, minutes, seconds=5):
        self.now = at(minutes, seconds)
        now_ms, rules = to_milliseconds(self.now), self.alert_api.rules()
        due = [(name, one) for name, one in self._breaches if one.start_ms <= now_ms]
        self._breaches = [one for one in self._breaches if one not in due]
        with self.service.campaign().writing() as db:
            stored = alerts.everything(db)
            before = [alert.episode for alert in stored]
            after, started = list(map(copy, before)), []
            for rule in rules:
                own = [one for one in after if one.rule == rule.name]
                started += fold(rule, own, [one for name, one in due if name == rule.name])
            for one in started:
                one.late = now_ms - one.fired_at_ms > 2 * MINUTE_MS
            for one in after + started:
                one.resolved = one.resolves_at_ms <= now_ms
            group(
                after + started,
                {one.id: replace(self._findings[one.rule, *one.labels], raised_ms=now_ms) for one in started},
            )
            alerts.update(db, zip(before, after, strict=True))
            alerts.add(db, started, None)
            carry_acknowledgements(db, stored, started)
            enqueue_alerts(db, self.settings, rules, now_ms)
        self.deliver()

    def alerts(self, rule):
        with self.service.state.reading() as db:
            own = sorted((one.fired_at_ms, one.id) for one, *_ in alerts.everything(db) if one.rule == rule)
        return [self.alert_api.get(alert_id) for _, alert_id in own]
