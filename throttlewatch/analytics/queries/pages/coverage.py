"""How far the stored data reaches, and how far it can be trusted."""

from collections.abc import Iterator
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS, Scope, during
from throttlewatch.analytics.writing.probes import TRANSIENT_TABLES
from throttlewatch.analytics.writing.reporters import TRACE_POLICY
from throttlewatch.events import DROP_COUNTS, HEARTBEAT_WAIT_SECONDS

_LAG_MS = "dateDiff('millisecond', ts, stored_at)"
_END_OF_TIME_SECONDS = 2**32 - 1


def extent(store: EventStore, scope: Scope) -> tuple[int, int] | None:
    """The seconds of the oldest and the newest row under the scope's filters, whatever its range."""
    spans = []
    for table, ever in _tables(store, Scope(0, _END_OF_TIME_SECONDS, scope.filters)).items():
        where = " AND ".join(["true", *ever.conditions])
        spans += ever.query(
            store, f"SELECT min(ts) AS first, max(ts) AS last, count() AS rows FROM {table} WHERE {where}"
        )
    times = [int(span[end].timestamp()) for span in spans if span["rows"] for end in ("first", "last")]
    return (min(times), max(times)) if times else None


def origins(store: EventStore, scope: Scope) -> set[str]:
    """Where the rows in the scope came from. Empty if there are none."""
    return {row["origin"] for row in scope.query_hours(store, " UNION ALL ".join(_origins_by_table(store, scope)))}


def has_rows(store: EventStore, scope: Scope) -> bool:
    """Attempts have no rollup by caller, so they are read only if no rejection matches."""
    return any(scope.query_hours(store, sql) for sql in _origins_by_table(store, scope))


def _origins_by_table(store: EventStore, scope: Scope) -> Iterator[str]:
    for table, its in _tables(store, scope).items():
        sums = "sum(rejected)" if table == "snapshots" else "count()"
        grain = DAY_SECONDS if its.by_address else HOUR_SECONDS
        yield f"SELECT origin FROM {its.rollup(table, 'origin', sums, grain=grain)}"


def has_traces(store: EventStore, scope: Scope) -> bool:
    rows = scope.rollup("snapshots", "policy", "sum(rejected)", also=f"policy = '{TRACE_POLICY}'")
    return bool(scope.query_hours(store, f"SELECT policy FROM {rows} LIMIT 1"))


def _tables(store: EventStore, scope: Scope) -> dict[str, Scope]:
    return {"rejections": narrow(store, scope), "snapshots" if scope.has_traffic else "attempts": scope}


def source_trouble(store: EventStore, scope: Scope, now: float) -> dict[str, int]:
    """Of the sources that sent a heartbeat in the range: what they dropped in it, and how many were degraded or silent.

    Silence is as of the range's end or `now`, whichever is earlier.
    """
    within = during(scope.start, scope.end)
    service = scope.only("service")
    # Drop counts are running totals, and the first heartbeat after the range reports the last drops in it.
    dropped = ", ".join(
        f"max({name}) - least(max({name}), maxIf({name}, NOT since_start)) AS new_{name}" for name in DROP_COUNTS
    )
    overdue = f"toUnixTimestamp(ts) + seconds + {HEARTBEAT_WAIT_SECONDS} < {int(min(now, scope.end))}"
    return service.query(
        store,
        f"""
        SELECT {", ".join(f"sum(new_{name}) AS {name}" for name in DROP_COUNTS)},
            countIf(is_silent) AS silent_sources, countIf(was_degraded) AS degraded_sources
        FROM (
            WITH ts >= toDateTime({scope.start:d}) AS since_start
            SELECT {dropped}, countIf(degraded AND {within}) > 0 AS was_degraded,
                argMaxIf(origin = 'live' AND NOT final AND {overdue}, seq, {within}) AS is_silent
            FROM heartbeats
            WHERE {" AND ".join([during(scope.start - DAY_SECONDS, scope.end + MINUTE_SECONDS), *service.conditions])}
            GROUP BY source, service HAVING countIf({within}) > 0)""",
    )[0]


def lag(store: EventStore, scope: Scope) -> dict[str, Any]:
    """The longest time from sending to storing among each bucket's live heartbeats, in seconds."""
    scope, step = scope.only("service"), max(scope.step(150), MINUTE_SECONDS)
    rows = scope.query(
        store,
        f"SELECT intDiv(toUInt32(ts), {step}) * {step} AS bucket, "
        f"greatest(max({_LAG_MS}), 0) / 1000 AS seconds "
        f"FROM heartbeats WHERE {scope.where} AND origin = 'live' GROUP BY bucket",
    )
    found = {row["bucket"]: row["seconds"] for row in rows}
    return {"step": step, "times": list(scope.buckets(step)), "seconds": list(map(found.get, scope.buckets(step)))}


def dead_letters(store: EventStore, scope: Scope, limit: int) -> dict[str, Any]:
    """The newest lines set aside during the range, and the `count` of all. A bad line has no time but its arrival."""
    arrived = f"FROM dead_letters WHERE {during(scope.start, scope.end, 'stored_at')}"
    columns = "stored_at, origin, place, reason, toValidUTF8(left(line, 400)) AS start"
    return {
        "count": store.value(f"SELECT sum(1 + countSubstrings(line, char(10))) {arrived}"),
        "rows": store.records(f"SELECT {columns} {arrived} ORDER BY stored_at DESC LIMIT {limit:d}") if limit else [],
    }


def storage(store: EventStore) -> list[dict[str, Any]]:
    return store.records(
        "SELECT table, sum(rows) AS rows, sum(bytes_on_disk) AS bytes FROM system.parts "
        "WHERE database = currentDatabase() AND active AND table NOT IN {hidden:Array(String)} "
        "GROUP BY table ORDER BY bytes DESC",
        {"hidden": ["migrations", *TRANSIENT_TABLES]},
    )
