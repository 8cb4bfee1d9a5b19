"""Every source and its state, and what is missing, for pages and metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries import health
from throttlewatch.analytics.writing.pipeline_health import HealthRecord
from throttlewatch.events import DROP_COUNTS
from throttlewatch.health.sources import FORGOTTEN_AFTER_MS, Liveness, Source, key_of
from throttlewatch.health.status import CLOCK_TOLERANCE_SECONDS
from throttlewatch.text import counted
from throttlewatch.times import SECOND_MS, to_milliseconds

DROPPING_SECONDS = 15 * 60
_STOPPED_SHOWN_SECONDS = 3600
_SHOWN = ("source", "service", "host", "pid", "store", "seconds", "final", "degraded", "misconfigurations")
STATES = ("silent", "dropping", "misconfigured", "degraded", "clock ahead", "held up", "reporting", "ended", "stopped")
"""The worst first."""


def present_sources(
    store: EventStore,
    now: float,
    *,
    since: float | None = None,
    stalled_since_ms: int | None = None,
    known: Mapping[str, Source] | None = None,
) -> list[dict[str, Any]]:
    """Those heard in the last week, or `since` if that is earlier. Drop counts are each source's totals.

    `known` are the scheduler's. Where one is up to date it decides, so that the page agrees with the alerts.
    """
    now_ms = round(now * SECOND_MS)
    start = int(min(now - FORGOTTEN_AFTER_MS / SECOND_MS, now if since is None else since))
    listed = []
    for row in health.last_heartbeats(store, start):
        entry, source = _entry(row, now), (known or {}).get(key_of(row))
        if not source or source.last_seq != row["seq"]:
            (source := Source(row["service"])).take_heartbeat(row, to_milliseconds(entry["last_seen"]))
        if stalled_since_ms is not None and not source.overdue(stalled_since_ms):
            source.held_up_until_ms = now_ms + 1
        listed.append((entry, source))
    liveness = Liveness((source for _, source in listed), now_ms)
    dropped_at = health.last_drops(store, {entry["source"]: one.dropped for entry, one in listed if one.dropped}, start)
    for entry, source in listed:
        state = liveness.of(source)
        entry |= {"dropped_at": dropped_at.get(entry["source"]), "overdue": source.overdue(now_ms)}
        entry |= {
            "is_reporting": state == "reporting",
            "state": _trouble(entry, now) if state == "reporting" else state,
        }
    shown = [
        each
        for each, _ in listed
        if not each["final"] or each["dropped_at"] or now - each["last_seen"].timestamp() < _STOPPED_SHOWN_SECONDS
    ]
    return sorted(shown, key=lambda each: (STATES.index(each["state"]), each["service"], each["host"], each["source"]))


def _entry(row: dict[str, Any], now: float) -> dict[str, Any]:
    lag_seconds = (row["stored_at"] - row["ts"]).total_seconds()
    # The store's stamp says when a sender with a wrong clock was heard, unless the store's clock is ahead of ours.
    last_seen = row["stored_at"] if row["stored_at"].timestamp() <= now + CLOCK_TOLERANCE_SECONDS else row["ts"]
    return {name: row[name] for name in (*_SHOWN, *DROP_COUNTS)} | {
        "last_seen": last_seen,
        "lag_seconds": max(lag_seconds, 0),
        "clock_ahead_seconds": -lag_seconds if -lag_seconds > CLOCK_TOLERANCE_SECONDS else 0,
    }


def _trouble(entry: dict[str, Any], now: float) -> str:
    if entry["dropped_at"] and now - entry["dropped_at"].timestamp() < DROPPING_SECONDS:
        return "dropping"
    if entry["misconfigurations"]:
        return "misconfigured"
    return "degraded" if entry["degraded"] else "clock ahead" if entry["clock_ahead_seconds"] else "reporting"


def dropped_by_type(source: dict[str, Any]) -> dict[str, int]:
    return {name.removeprefix("dropped_").removesuffix("s"): source[name] for name in DROP_COUNTS}


def losses(sources: Iterable[dict[str, Any]], gaps: Iterable[HealthRecord]) -> list[dict[str, Any]]:
    """Each thing that is or may be missing, once, newest first."""
    found = [(gap.ts, f"Kafka, {gap.place}", f"{counted(gap.count, 'record')} removed unread") for gap in gaps]
    for each in sources:
        where = f"{each['service']} on {each['host']}, pid {each['pid']}" if each["host"] else each["service"]
        if each["dropped_at"]:
            dropped = " and ".join(counted(count, kind) for kind, count in dropped_by_type(each).items() if count)
            found.append((each["dropped_at"], where, f"{dropped} dropped"))
        if each["state"] in ("ended", "silent"):
            what = (
                f"It stopped without a final heartbeat. If it was killed, up to {each['seconds']} s of request counts "
                "and 1 s of rejections may be missing. If it still runs, its events are waiting in its spool."
            )
            found.append((each["last_seen"], where, what))
    return [{"at": at, "where": where, "what": what} for at, where, what in sorted(found, reverse=True)]
