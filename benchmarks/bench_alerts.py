"""How soon alerts arrive, what an evaluation costs, and how quick a backtest is.

Latency runs from the end of the fifth minute to the webhook's call; `bench_paging` times a count. It crosses the real
limiter, its emitter, HTTP intake, embedded ClickHouse and the scheduler, all with their default settings. Their common
clock is shifted so that a minute is about to end. Samples are spread over the scheduler's interval; the worst counts.

The other figures are taken on a copy of the 30-day corpus, whose heavy clients keep hundreds of alerts firing.
It gains a tenth as many login attempts, and in its last hour a spray and stuffing, some of whose guesses are right.
A backtest of all shipped rules, and a first start on a smaller store until all of it is judged, are compared with the
last release, each in a process of its own. Both must raise the same alerts. Then 100,000 more clients are
refused in the last hour, and go on being refused between the evaluations that are timed (queries, state and outbox).
The median counts. The slowest is the first end of a minute, when the surge rules read their week of history.

`python -m benchmarks.bench_alerts REJECTIONS` times the evaluations alone.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks import corpus, release
from benchmarks.table import Row, print_table
from tests.support.alerting import Hook
from tests.support.services import wait_for
from throttlewatch.alerts.evaluation import arrivals, evaluator
from throttlewatch.alerts.evaluation.progress import Progress, save_progress
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.arrivals import table_sizes
from throttlewatch.limiter import Limiter, Request
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.settings import Settings
from throttlewatch.server.wiring import listen, pipeline, url_of
from throttlewatch.state.database import SQLITE_FILE, SqliteState
from throttlewatch.state.leadership import Term
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS, to_milliseconds

DAYS, CLIENTS, ACTIVE_CLIENTS = 30, 200_000, 100_000
END = to_milliseconds(corpus.END)
INTERVAL = AlertSettings().evaluate_every

_ATTEMPTS = """
INSERT INTO attempts (source, seq, ts, service, policy, enforced, endpoint, client, ip, target, refunded, stored_at)
WITH
    fromUnixTimestamp64Milli({end:Int64} - toInt64((1 - number / {rows:UInt64}) * {span:UInt64}), 'UTC') AS time,
    cityHash64(number, 1) % 1000 AS kind,
    {end:Int64} - toUnixTimestamp64Milli(time) < 3600000 AND kind < 300 AS attacks,
    if(attacks, cityHash64(number, 2), cityHash64(number, 2) % intDiv({rows:UInt64}, 10)) AS account,
    multiIf(attacks AND kind < 50, 100 + kind % 5, attacks, 1000 + account % intDiv({rows:UInt64}, 7000),
        kind >= 800, kind % 20, 100000 + account) AS host,
    IPv4NumToString(toUInt32(toUInt32(toIPv4('10.0.0.0')) + host)) AS address
SELECT 'logins', number, time, 'shop', 'account', true, '/login', address, address,
    concat('account-', toString(account)), cityHash64(number, 3) % 100 < if(attacks, 2, 96), now64(3) - INTERVAL 1 DAY
FROM numbers({rows:UInt64})
"""
_BACKTEST = """
import sys, time
from pathlib import Path
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
with EventStore(Path(sys.argv[1])) as store:
    api = AlertApi(store, AlertSettings(), lambda: int(sys.argv[2]) / 1000)
    store.query("SELECT 1")
    started = time.perf_counter()
    found = api.backtest()
    print(time.perf_counter() - started, sorted((one.id, one.resolved_at, one.value) for one in found))
"""
_FIRST_START = """
import sys, time
from pathlib import Path
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics.engine.store import EventStore
for file in Path(sys.argv[1]).glob("alerts.sqlite*"):
    file.unlink()
with EventStore(Path(sys.argv[1])) as store:
    service = AlertService(store, AlertSettings(), lambda: int(sys.argv[2]) / 1000)
    store.query("SELECT 1")
    started = time.perf_counter()
    while service.evaluate() and service._evaluator.is_behind:
        pass
    print(time.perf_counter() - started, store.query("SELECT DISTINCT rule, labels FROM alerts ORDER BY ALL"))
"""


def run(quick: bool) -> Iterator[Row]:
    yield from _latencies(samples=1 if quick else 5)
    rejections, fewer = (2_000_000, 1_000_000) if quick else (100_000_000, 15_000_000)
    stores = release.stores(rejections)
    yield _beside_release(f"Backtest 30 days, {rejections // 10**6}M rejections", _BACKTEST, stores)
    with tempfile.TemporaryDirectory(dir=corpus.CACHE) as scratch:  # A first start judges the last day's inserts.
        stores = release.stores(fewer, Path(scratch))
        yield _beside_release(f"The first start, {fewer // 10**6}M rejections", _FIRST_START, stores)
    with _store(rejections) as store:
        yield from _evaluations(store, rejections)


def _beside_release(what: str, script: str, stores: tuple[Path, Path]) -> Row:
    (ours, our_alerts), (theirs, their_alerts) = (
        release.python(tree, script, data, END).split(" ", 1)
        for tree, data in zip((release.ROOT, release.checkout()), stores, strict=True)
    )
    assert our_alerts == their_alerts
    return Row(what, float(ours), float(theirs), "s", release.NAME, 4)


@contextmanager
def _store(rejections: int) -> Iterator[EventStore]:
    with corpus.cached(rejections, DAYS, CLIENTS) as store:
        original = store.data
    with tempfile.TemporaryDirectory(dir=corpus.CACHE) as scratch:
        data = corpus.copy(original, Path(scratch) / "data")
        with EventStore(data) as store:
            sizes = {"end": END, "rows": rejections // 10, "span": DAYS * DAY_MS}
            store.command(_ATTEMPTS, sizes, {"insert_allow_materialized_columns": 1})
            store.command("OPTIMIZE TABLE attempts FINAL")
            # A corpus that was generated a moment ago must not be taken for events that have just arrived.
            age = table_sizes(store)[0] - store.value("SELECT toUnixTimestamp64Milli(max(stored_at)) FROM snapshots")
            with mock.patch.object(arrivals, "VISIBLE_WITHIN_MS", min(arrivals.VISIBLE_WITHIN_MS, age - SECOND_MS)):
                yield store


def _timed(function, *arguments) -> float:
    started = time.perf_counter()
    result = function(*arguments)
    assert result
    return time.perf_counter() - started


def _running_at(store: EventStore, now: int) -> Callable[[int], bool]:
    """The `evaluate` of an evaluator that has caught up by `now`, and has already raised what was firing then."""
    for file in store.data.glob("alerts.sqlite*"):
        file.unlink()
    live = evaluator.Evaluator(store, AlertSettings(receivers={"soc": {"webhook": "http://127.0.0.1/never-called"}}))
    term = Term(SqliteState(store.data / SQLITE_FILE))
    with term.writing() as db:
        save_progress(db, Progress(stored_until_ms=table_sizes(store)[0]))
    live.evaluate(term, now)
    return functools.partial(live.evaluate, term)


def _evaluations(store: EventStore, rejections: int) -> Iterator[Row]:
    start, apart = END - 3 * MINUTE_MS, 30

    def refuse(since: int, until: int) -> None:
        store.command(
            f"""INSERT INTO rejections (source, seq, ts, service, policy, enforced, endpoint, client, ip, status)
                SELECT 'crowd', instant, fromUnixTimestamp64Milli(instant, 'UTC'), 'api', 'api', true, '/v1/orders',
                    concat('crowd-', toString(caller)), IPv4NumToString(toUInt32({0xC6120000} + caller)), 429
                FROM (
                    SELECT toInt64({since} + number * {apart}) AS instant,
                        intDiv(instant, {apart}) % {ACTIVE_CLIENTS} AS caller
                    FROM numbers({(until - since) // apart}))"""
        )

    refuse(start - ACTIVE_CLIENTS * apart, start)
    live, seconds = _running_at(store, start), []
    for now in range(start + INTERVAL, END, INTERVAL):
        refuse(now - INTERVAL, now)
        seconds.append(_timed(live, now))
    what = f"Evaluate all shipped rules, {rejections // 10**6}M rejections, over 100,000 active clients"
    yield Row(what, statistics.median(seconds), 0.5, "s", "bound", 1)
    yield Row("The same at the end of a minute, with the surge rules", max(seconds[12:]), 0.5, "s", "bound", 1)
    yield Row("The slowest, which reads their history", max(seconds), 0.5, "s", "bound")


class _Clock:
    """Real time plus `shift`, or standing still at `fixed`."""

    shift: float = -DAY_MS / SECOND_MS
    fixed: float | None = None

    def __call__(self) -> float:
        return time.time() + self.shift if self.fixed is None else self.fixed


def _latencies(samples: int) -> Iterator[Row]:
    clock, rates = _Clock(), []
    with (
        tempfile.TemporaryDirectory() as data,
        mock.patch.dict(os.environ, THROTTLEWATCH_INGEST_TOKEN="ingest", THROTTLEWATCH_SPOOL_DIR=f"{data}/spool"),
        Hook() as hook,
        listen("127.0.0.1", 0) as listener,
        EventStore(Path(data)) as store,
    ):
        settings = Settings(data=Path(data), receivers={"soc": {"webhook": hook.url}})
        service = AlertService(store, settings, clock)
        with pipeline(store, settings, Tokens("ingest", "viewer", "admin"), ["ingest"], listener):
            service.start()
            started = time.monotonic()
            for sample in range(samples):
                print(f"alerts: latency, sample {sample + 1} of {samples}", file=sys.stderr)
                interval = INTERVAL / SECOND_MS
                time.sleep((started + sample * interval / samples - time.monotonic()) % interval)
                rates.append(_sample(f"sample-{sample}", url_of(listener), hook, clock))
            service.stop()
    yield Row("From the end of the fifth minute to the webhook", max(rates), 20, "s", "bound", 1)


def _sample(name: str, url: str, hook: Hook, shared: _Clock) -> float:
    minute_end = (shared() // 60 + 10) * 60
    shared.shift += minute_end - 2 - shared()
    own = _Clock()
    own.shift, own.fixed = shared.shift, minute_end - 300
    config = {"service": name, "events": url, "policies": {"login": {"limit": "1/hour", "key": "client"}}}
    limiter = Limiter(config, clock=own)
    request = Request(method="POST", path="/login", ip="203.0.113.7", client=name)
    for minute in range(5):
        own.fixed = minute_end - 299 + minute * 60
        for _ in range(20):
            limiter.check(request)
    own.fixed = None
    assert not limiter.check(request).allowed
    rule = "sustained-429-rate"
    wait_for(lambda: any(name in one["commonLabels"].values() for one in hook.messages(rule)), rule)
    heard_at = shared()
    limiter.close()
    return heard_at - minute_end


if __name__ == "__main__":
    with _store(int(sys.argv[1])) as filled:
        print_table(_evaluations(filled, int(sys.argv[1])))
