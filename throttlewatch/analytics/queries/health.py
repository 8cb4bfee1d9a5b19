"""The present state of the pipeline and its senders. A `stamp` is when a row was stored, on ClickHouse's clock."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import DROP_COUNTS, Heartbeat

_STAMP = "toUnixTimestamp64Milli(max(stored_at)) / 1000"
_MOST_SERVICES = 20
_SENT_TABLES = {"heartbeats": "host", "rejections": "''", "snapshots": "''"}  # Each with what gives its sender's host.
_CLOCK_REASON = "reason LIKE '%check the sender''s clock'"


class SignsOfLife(NamedTuple):
    now: float
    probes: dict[str, float]
    """By route, the stamp of the last."""
    reports: list[tuple[str, float]]
    """The last of each process that made one in the last day, with its stamp."""
    rows: int
    """In the tables that `senders_ahead` and `recent_dead_letters` read."""


def signs_of_life(store: EventStore) -> SignsOfLife:
    counts = " + ".join(f"(SELECT count() FROM {table})" for table in (*_SENT_TABLES, "dead_letters"))
    rows = store.query(
        f"""SELECT 'store', '', toString({counts}), toUnixTimestamp64Milli(now64(3)) / 1000
            UNION ALL SELECT 'probe', route, '', {_STAMP} FROM probes GROUP BY route
            UNION ALL SELECT 'report', process, argMax(report, stored_at), {_STAMP} FROM process_reports
                WHERE stored_at > now() - INTERVAL 1 DAY GROUP BY process"""
    )
    *signs, (_, _, count, now) = sorted(rows)
    probes = {route: stamp for kind, route, _, stamp in signs if kind == "probe"}
    return SignsOfLife(now, probes, [(text, stamp) for kind, _, text, stamp in signs if kind == "report"], int(count))


def server_disks(store: EventStore) -> list[tuple[str, int, int]]:
    """Path, free bytes and total bytes. Empty if the account may not see them."""
    try:
        return store.query("SELECT path, free_space, total_space FROM system.disks")
    except StoreUnavailable:
        raise
    except StoreError:
        return []


def senders_ahead(store: EventStore, within_seconds: float, by_seconds: int) -> list[dict[str, Any]]:
    """Each `service` whose lately stored events are dated in the future, some `senders`, and by how many `seconds`.

    A sender is named by its host if it sends heartbeats, and otherwise by its source.
    """
    recent = f"stored_at > {_ago(within_seconds)} AND origin = 'live'"
    ahead = f"ts > {_ago(within_seconds - by_seconds)} AND ts > stored_at + INTERVAL {by_seconds:d} SECOND"
    parts = " UNION ALL ".join(
        f"SELECT service, source, stored_at, {host} AS host, dateDiff('second', stored_at, ts) AS seconds_ahead "
        f"FROM {table} WHERE {recent} AND {ahead}"
        for table, host in _SENT_TABLES.items()
    )
    return store.records(
        f"""SELECT service, arraySort(groupUniqArray(5)(sender)) AS senders, max(most) AS seconds, max(last) AS stamp
            FROM (
                SELECT service, if(max(host) = '', source, max(host)) AS sender, max(seconds_ahead) AS most,
                    {_STAMP} AS last
                FROM ({parts}) GROUP BY service, source)
            GROUP BY service ORDER BY service LIMIT {_MOST_SERVICES}"""
    )


def recent_dead_letters(store: EventStore, within_seconds: float) -> list[dict[str, Any]]:
    """Live lines set aside lately, by the `service` that they name, if any, and by whether their clock is at fault."""
    field = "left(toValidUTF8(simpleJSONExtractString(replaceAll(start, '\": \"', '\":\"'), '{}')), 256)".format
    return store.records(
        f"""SELECT service, wrong_clock, sum(lines) AS count, arraySort(groupUniqArray(5)(sender)) AS senders,
                any(a_reason) AS reason, max(last) AS stamp
            FROM (
                SELECT {field("service")} AS service, {field("source")} AS source, {_CLOCK_REASON} AS wrong_clock,
                    sum(lines_in_row) AS lines, any(reason) AS a_reason, {_STAMP} AS last,
                    coalesce(nullIf(max({field("host")}), ''), nullIf(source, ''), any(place)) AS sender
                FROM (
                    SELECT place, reason, stored_at, left(line, 2048) AS start,
                        1 + countSubstrings(line, '\\n') AS lines_in_row
                    FROM dead_letters WHERE stored_at > {_ago(within_seconds)} AND origin = 'live'
                    ORDER BY stored_at DESC LIMIT 2000)
                GROUP BY service, source, wrong_clock)
            GROUP BY service, wrong_clock ORDER BY count DESC LIMIT {_MOST_SERVICES}"""
    )


def _ago(seconds: float) -> str:
    return f"now64(3) - toIntervalMillisecond({round(seconds * 1000)})"


def recent_heartbeats(store: EventStore, stored_since_ms: int) -> list[dict[str, Any]]:
    """The last heartbeat of each live source that has stored one since then."""
    fields = [name for name in Heartbeat.__struct_fields__ if name not in ("v", "source", "service")]
    return store.records(
        f"""SELECT source, service, {", ".join(f"argMax(beat.{name}, beat.seq) AS {name}" for name in fields)}
            FROM heartbeats AS beat
            WHERE stored_at >= fromUnixTimestamp64Milli({stored_since_ms:d}) AND origin = 'live'
            GROUP BY source, service""",
        settings={"max_execution_time": 120},
    )


def last_heartbeats(store: EventStore, since_seconds: int) -> list[dict[str, Any]]:
    """The last heartbeat of each live source since then.

    The `by_source` projection says when each was, so only those rows are read.
    """
    return store.records(
        f"""SELECT *, stored_at FROM heartbeats
            WHERE origin = 'live' AND (ts, source) IN (
                SELECT argMax(last_ts, last_seq), source FROM (
                    SELECT source, max(seq) AS last_seq, max(ts) AS last_ts FROM heartbeats
                    WHERE toStartOfHour(ts) >= toDateTime({max(0, since_seconds - 3600):d})
                    GROUP BY source, toStartOfHour(ts))
                GROUP BY source)
            ORDER BY source, seq DESC LIMIT 1 BY source, service"""
    )


def last_drops(store: EventStore, totals: Mapping[str, int], since_seconds: int) -> dict[str, datetime]:
    """For sources with these totals of dropped events, when each first reported its total."""
    if not totals:
        return {}
    sources = f"[{','.join(map(string_literal, totals))}]"
    return dict(
        store.query(
            f"""SELECT source, min(ts) FROM heartbeats
                WHERE ts >= toDateTime({max(0, since_seconds - 3600):d}) AND source IN {sources}
                    AND {" + ".join(DROP_COUNTS)} = transform(source, {sources}, {list(totals.values())}, 0)
                GROUP BY source""",
            settings={"max_query_size": 64 * 2**20},
        )
    )
