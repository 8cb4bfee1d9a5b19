"""Pleasanter's `ratelimitlogs.json`: thinned details of refusals, and complete totals."""

from typing import Annotated

from msgspec import Meta, Struct

from throttlewatch.events import Count
from throttlewatch.ingest.logs.entries import MAX_REPEATS, Entry, Record, Totals
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.formats.json_lines import json_reader
from throttlewatch.ingest.logs.times import TimeParser

_REFUSALS = {"RateLimitRejected": True, "RateLimitWouldHaveRejected": False}
_MODES = {"On": True, "LogOnly": False}


class _PleasanterEvent(Struct, rename="pascal"):
    event_type: str
    policy_name: str | None = None
    algorithm: str | None = None
    partition_key: str | None = None
    request_path: str | None = None
    method: str | None = None
    retry_after_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    suppressed_count: Annotated[int, Meta(ge=0, le=MAX_REPEATS)] | None = None
    window_started_at: str = ""
    window_ended_at: str = ""
    counts: dict[str, Count] | None = None


class _PleasanterLine(Struct):
    timestamp: str
    ratelimitlog: _PleasanterEvent


_decode = json_reader(_PleasanterLine)


def read(text: str, times: TimeParser) -> Record | None:
    line = _decode(text)
    event = line.ratelimitlog
    if event.event_type == "RateLimitMetricsSnapshot":
        return _totals(event, times)
    suppressed = event.event_type.endswith("Suppressed")
    enforced = _REFUSALS.get(event.event_type.removesuffix("Suppressed"))
    if enforced is None or (suppressed and not (event.partition_key and event.suppressed_count)):
        return None
    kind, _, name = (event.partition_key or "").partition(":")
    return Entry(
        times[line.timestamp],
        event.method or "",
        (event.request_path or "").partition("?")[0],
        name if kind == "ip" else "",
        name if kind == "user" else "",
        429,
        policy=event.policy_name or "",
        refused=True,
        enforced=enforced,
        retry_after_seconds=event.retry_after_seconds,
        api_key=name if kind == "apikey" else "",
        algorithm=event.algorithm or "",
        repeats=(event.suppressed_count or 1) if suppressed else 1,
    )


def _totals(event: _PleasanterEvent, times: TimeParser) -> Totals:
    start, end = times[event.window_started_at], times[event.window_ended_at]
    counts = []
    for name, count in (event.counts or {}).items():
        policy, *terms = name.rsplit("_", 2)
        if not policy or len(terms) != 2 or terms[1] not in _MODES:
            raise ValueError(f"the count {name[:60]!r} is not named POLICY_KIND_MODE")
        counts.append((policy, _MODES[terms[1]], count))
    return Totals(start, min(max(round(end - start), 1), 86_400), counts)


FORMAT = Format("pleasanter", read, "totals", "pleasanter")
