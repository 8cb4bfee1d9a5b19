"""A refusal that a proxy's log shows, and that the limiter behind it reported too."""

import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import ip_network

import pytest

from tests.support.events import rejection, snapshot
from tests.support.logs import IP, access, at, error, import_log, totals, write
from tests.support.variants import long
from throttlewatch.analytics.admin.forget import forget
from throttlewatch.analytics.admin.person import ErasedAddress
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.analytics.writing.reconciler import Reconciler
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat
from throttlewatch.ingest.service import IngestService
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.jobs import Jobs

REQUEST = {"ip": IP, "client": IP, "method": "POST", "path": "/login"}
LINES = [access(1)] * 3 + [access(second % 4 + 2, 429) for second in range(17)] + [access(3, path="/app.js")] * 2
"""Three logins and twelve refusals are the application's. nginx refused five more, and served two files."""
MOST = "SELECT greatest((SELECT count() FROM rejections), sum(rejected)) FROM traffic"


@pytest.fixture(autouse=True)
def _forget_matches(store):
    yield
    for table in ("held_events", "matched_refusals", "heartbeats"):
        store.command(f"TRUNCATE TABLE {table}")


def limiters(at=at):
    counts = {"ts": at(0), "requests": 15, "rejected": 12}
    refusals = [rejection(ts=at(second % 4 + 2.4), **REQUEST) for second in range(12)]
    return refusals, [snapshot(**counts), snapshot(policy="*", **counts)]


def policies(store):
    return Counter(policy for (policy,) in store.query("SELECT policy FROM rejections"))


@pytest.mark.parametrize(
    ("order", "service"),
    [
        ("limiter access", "web"),
        ("access limiter", "shop"),
        *long(
            ("limiter access error", "shop"),
            ("limiter access", "shop"),
            ("access limiter", "web"),
            ("access error limiter", "web"),
        ),
        *long(("error limiter access", "shop"), ("limiter access limiter access replace", "web")),
    ],
)
def test_each_request_counts_once_in_any_order(store, tmp_path, order, service):
    refusals, counts = limiters()
    logs = {"access": LINES, "replace": LINES, "error": [error(second) for second in (2, 2, 3, 4, 5)]}
    access_log = None
    for step in order.split():
        if step == "limiter":
            EventWriter(store).write_events(refusals + counts, "live")
            assert store.value(MOST) <= 17
            Reconciler(store).run()
        else:
            job = import_log(store, write(tmp_path / step, logs[step]), service=service, replace=step == "replace")
            access_log = access_log if step == "error" else job
    assert totals(store) == (22, 17)
    assert access_log.importer.ledger.matched(*access_log.logs) == 12
    assert store.value("SELECT count() FROM rejections WHERE source = 'test'") == 12
    assert policies(store) == ({"login": 17} if "error" in order else {"login": 12, "access-log": 5})
    assert store.value("SELECT count() FROM held_events FINAL WHERE is_held") == 0


class Live:
    """A limiter and a follower that send to one server, whose clock the test moves."""

    def __init__(self, store):
        self.store, self.start = store, time.time() // 60 * 60 - 60
        self.now, self.beats = self.start, 0
        self.refusals, self.counts = limiters(self.at)
        log = {"source": "log:a", "service": "web", "policy": "access-log"}
        self.lines = [rejection(ts=self.at(second % 4 + 2), **REQUEST, **log) for second in range(17)]
        for policy in ("access-log", "*"):
            self.lines.append(snapshot(**log | {"policy": policy}, ts=self.at(0), requests=20, rejected=17))

    def at(self, second):
        return datetime.fromtimestamp(self.start + second, UTC)

    def beat(self, second):
        self.beats += 1
        return [Heartbeat(1, "test", self.beats, self.at(second), "shop", self.at(second))]

    def step(self, second, events=()):
        """Each time with a new writer, as after a restart. Returns the refusals that are then stored."""
        self.now = self.start + second
        EventWriter(self.store, lambda: self.now).write_events(events, "live")
        Reconciler(self.store, lambda: self.now).run()
        return self.store.value("SELECT count() FROM rejections")


def test_live_lines_wait_for_the_limiter_so_nothing_is_taken_back(store, monkeypatch):
    live, counted = Live(store), Counter(store.counters.read("rejected"))
    monkeypatch.setattr(store, "long_command", pytest.fail)
    assert live.step(0, live.beat(0)) == live.step(5.5, live.lines) == 0
    assert live.step(5.6, live.refusals) == 12
    assert live.step(9) == 17
    assert store.value("SELECT count() FROM snapshots") == 0
    live.step(10, live.counts + live.beat(10))
    assert totals(store) == (20, 17)
    assert live.step(11, live.lines) == live.step(15) == 17
    assert totals(store) == (20, 17)
    counted = Counter(store.counters.read("rejected")) - counted
    assert counted == {("shop", "login"): 12, ("shop", "*"): 12, ("web", "access-log"): 5, ("web", "*"): 5}


@pytest.mark.parametrize("failing", ["long_command", *long("insert", "insert_arrow")])
def test_a_late_limiter_displaces_the_log_though_the_store_fails_meanwhile(store, monkeypatch, failing):
    live = Live(store)
    assert live.step(0, live.beat(-60)) == live.step(6, live.lines) == 0
    assert live.step(130) == 17
    counted = store.counters.read("rejected")["web", "*"]
    EventWriter(store, lambda: live.now).write_events(live.refusals + live.counts, "live")
    real, calls = getattr(store, failing), iter(range(99))

    def every_other_fails(*arguments):
        real(*arguments)
        assert store.value(MOST) <= 17
        if next(calls) in (0, 2):
            raise StoreUnavailable("no answer")

    monkeypatch.setattr(store, failing, every_other_fails)
    with pytest.raises(StoreUnavailable):
        live.step(131)
    assert "no answer" in store.counters.write_error(60)
    with suppress(StoreUnavailable):
        live.step(132)
    live.step(133)
    assert totals(store) == (20, 17)
    assert policies(store) == {"login": 12, "access-log": 5}
    assert store.counters.read("rejected")["web", "*"] >= counted


def test_a_person_who_is_forgotten_is_not_stored_from_the_queue(store):
    live = Live(store)
    live.step(0, live.beat(0))
    live.step(6, live.lines)
    forget(store, ErasedAddress(ip_network(IP)))
    assert live.step(200) == 0


def test_a_pass_that_hangs_is_reported_as_a_write_that_failed(store, monkeypatch):
    def hang(_):
        for seconds in (100, 21):
            elapsed.append(seconds)
            by_name["watching the matching"].run()
            errors.append(store.counters.write_error(5))

    elapsed, errors = [], []
    store.counters.wrote("held_events")
    monkeypatch.setattr(Reconciler, "run", hang)
    IngestService(store, IngestSettings(), jobs := Jobs(lambda: sum(elapsed)))
    by_name = {job.name: job for job in jobs.all}
    by_name["matching logs and traces"].run()
    assert errors == ["", "held_events: matching logs and traces has not finished"]
