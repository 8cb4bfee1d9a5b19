"""The present state of every source, from its last heartbeat."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries import health
from throttlewatch.analytics.writing.pipeline_health import HealthRecord
from throttlewatch.health.status import CLOCK_TOLERANCE_SECONDS
from throttlewatch.text import counted

REMEMBERED_SECONDS = 7 * 86_400
DROPPING_SECONDS = 15 * 60
_STOPPED_SHOWN_SECONDS = 3600

STATES = ("silent", "dropping", "misconfigured", "degraded", "clock ahead", "held up", "reporting", "ended", "stopped")
"""The worst first. A source that `ended` said no goodbye, and others of its service have carried on.

One that is `held up` is not heard because the pipeline itself is stalled.
"""


def present_sources(
    store: EventStore, now: float, *, since: float | None = None, stalled_since: float | None = None
) -> list[dict[str, Any]]:
    """Those heard in the last week, or `since` if that is earlier. Drop counts are each source's totals."""
    start = int(min(now - REMEMBERED_SECONDS, now if since is None else since))
    sources = [_source(row, now) for row in health.last_heartbeats(store, start)]
    totals = {each["source"]: total for each in sources if (total := sum(each[name] for name in health.DROP_COLUMNS))}
    dropped_at = health.last_drops(store, totals, start)
    carried_on_until: dict[str, float] = defaultdict(float)
    for each in sources:
        until = each["last_seen"].timestamp() if each["final"] or each["overdue"] else now
        carried_on_until[each["service"]] = max(carried_on_until[each["service"]], until)
    for each in sources:
        each["dropped_at"] = dropped_at.get(each["source"])
        each["state"] = _state(each, now, carried_on_until[each["service"]], stalled_since)
        each["is_reporting"] = not (each["final"] or each["overdue"])
    shown = [
        each
        for each in sources
        if not each["final"] or each["dropped_at"] or now - each["last_seen"].timestamp() < _STOPPED_SHOWN_SECONDS
    ]
    return sorted(shown, key=lambda each: (STATES.index(each["state"]), each["service"], each["host"], each["source"]))


def _source(row: dict[str, Any], now: float) -> dict[str, Any]:
    lag_seconds = (row["stored_at"] - row["ts"]).total_seconds()
    # The store's stamp says when a sender with a wrong clock was heard, unless the store's clock is ahead of ours.
    last_seen = row["stored_at"] if row["stored_at"].timestamp() <= now + CLOCK_TOLERANCE_SECONDS else row["ts"]
    kept = ("source", "service", "host", "pid", "store", "seconds", "final", "degraded", *health.DROP_COLUMNS)
    return {name: row[name] for name in kept} | {
        "misconfigurations": row["misconfigurations"],
        "last_seen": last_seen,
        "overdue": now - last_seen.timestamp() > row["seconds"] + health.HEARTBEAT_WAIT_SECONDS,
        "lag_seconds": max(lag_seconds, 0),
        "clock_ahead_seconds": -lag_seconds if -lag_seconds > CLOCK_TOLERANCE_SECONDS else 0,
    }


def _state(source: dict[str, Any], now: float, carried_on_until: float, stalled_since: float | None) -> str:
    if source["final"]:
        return "stopped"
    if source["overdue"]:
        due = source["last_seen"].timestamp() + source["seconds"]
        if stalled_since is not None and due + health.HEARTBEAT_WAIT_SECONDS > stalled_since:
            return "held up"
        return "ended" if carried_on_until > due else "silent"
    if source["dropped_at"] and now - source["dropped_at"].timestamp() < DROPPING_SECONDS:
        return "dropping"
    if source["misconfigurations"]:
        return "misconfigured"
    return "degraded" if source["degraded"] else "clock ahead" if source["clock_ahead_seconds"] else "reporting"


def dropped_by_type(source: dict[str, Any]) -> dict[str, int]:
    return {name.removeprefix("dropped_").removesuffix("s"): source[name] for name in health.DROP_COLUMNS}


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
                f"It said no goodbye. If it was killed, up to {each['seconds']} s of request counts and 1 s of "
                "rejections may be missing. If it still runs, its events are waiting in its spool."
            )
            found.append((each["last_seen"], where, what))
    return [{"at": at, "where": where, "what": what} for at, where, what in sorted(found, reverse=True)]
