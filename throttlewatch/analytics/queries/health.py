"""The present state of the pipeline and its senders. Ages are measured on ClickHouse's clock, which stamps the rows."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import Heartbeat

HEARTBEAT_WAIT_SECONDS = 60
"""How long past its due time a heartbeat is waited for."""
DROP_COLUMNS = tuple(name for name in Heartbeat.__struct_fields__ if name.startswith("dropped_"))
_AGE_SECONDS = "dateDiff('millisecond', max(stored_at), now64(3)) / 1000"
_MOST_SERVICES = 20
_CLOCK_REASON = "reason LIKE '%check the sender''s clock'"


def clock_seconds(store: EventStore) -> float:
    return float(store.value("SELECT toUnixTimestamp64Milli(now64(3)) / 1000"))


def probe_ages_seconds(store: EventStore) -> dict[str, float]:
    """By route, how long ago its last probe was stored."""
    return dict(store.query(f"SELECT route, {_AGE_SECONDS} FROM probes GROUP BY route"))


def process_reports(store: EventStore) -> list[tuple[str, float]]:
    """The last report of each process that made one in the last day, with its age in seconds."""
    return store.query(
        f"""SELECT argMax(report, stored_at), {_AGE_SECONDS} FROM process_reports
            WHERE stored_at > now() - INTERVAL 1 DAY GROUP BY process ORDER BY process"""
    )


def server_disks(store: EventStore) -> list[tuple[str, int, int]]:
    """Path, free bytes and total bytes. Empty if the account may not see them."""
    try:
        return store.query("SELECT path, free_space, total_space FROM system.disks")
    except StoreUnavailable:
        raise
    except StoreError:
        return []


def senders_ahead(store: EventStore, within_seconds: float, by_seconds: int) -> list[tuple[str, list[str], int]]:
    """The services whose lately stored events are dated in the future: name, some senders, and seconds ahead.

    A sender is named by its host if it sends heartbeats, and otherwise by its source.
    """
    recent = f"stored_at > {_ago(within_seconds)} AND origin = 'live'"
    ahead = f"ts > {_ago(within_seconds - by_seconds)} AND ts > stored_at + INTERVAL {by_seconds:d} SECOND"
    parts = " UNION ALL ".join(
        f"SELECT service, source, {host} AS host, dateDiff('second', stored_at, ts) AS seconds_ahead "
        f"FROM {table} WHERE {recent} AND {ahead}"
        for table, host in (("heartbeats", "host"), ("rejections", "''"), ("snapshots", "''"))
    )
    return store.query(
        f"""SELECT service, arraySort(groupUniqArray(5)(sender)), max(most) FROM (
                SELECT service, if(max(host) = '', source, max(host)) AS sender, max(seconds_ahead) AS most
                FROM ({parts}) GROUP BY service, source)
            GROUP BY service ORDER BY service LIMIT {_MOST_SERVICES}"""
    )


def recent_dead_letters(store: EventStore, within_seconds: float) -> list[dict[str, Any]]:
    """Live lines set aside lately, by the `service` that they name, if any, and by whether their clock is at fault."""
    field = "left(toValidUTF8(simpleJSONExtractString(replaceAll(start, '\": \"', '\":\"'), '{}')), 256)".format
    return store.records(
        f"""SELECT service, wrong_clock, sum(lines) AS count, arraySort(groupUniqArray(5)(sender)) AS senders,
                any(a_reason) AS reason
            FROM (
                SELECT {field("service")} AS service, {field("source")} AS source, {_CLOCK_REASON} AS wrong_clock,
                    sum(lines_in_row) AS lines, any(reason) AS a_reason,
                    coalesce(nullIf(max({field("host")}), ''), nullIf(source, ''), any(place)) AS sender
                FROM (
                    SELECT place, reason, left(line, 2048) AS start, 1 + countSubstrings(line, '\\n') AS lines_in_row
                    FROM dead_letters WHERE stored_at > {_ago(within_seconds)} AND origin = 'live' LIMIT 2000)
                GROUP BY service, source, wrong_clock)
            GROUP BY service, wrong_clock ORDER BY count DESC LIMIT {_MOST_SERVICES}"""
    )


def _ago(seconds: float) -> str:
    return f"now64(3) - toIntervalMillisecond({round(seconds * 1000)})"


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
                    AND {" + ".join(DROP_COLUMNS)} = transform(source, {sources}, {list(totals.values())}, 0)
                GROUP BY source""",
            settings={"max_query_size": 64 * 2**20},
        )
    )
