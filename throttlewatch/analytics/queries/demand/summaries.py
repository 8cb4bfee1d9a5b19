"""Each key's peaks by hour and by day, worked out ahead of time so that a long range is quick to read.

A summary is found by the digest of the reports that it was made from. So late, repaired, erased or expired reports,
and a range that cuts an hour, only cause the reports themselves to be read: a summary cannot be out of date.
"""

import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.reports import Hour, PolicyReports, reported_policies
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.events import CONTRACT

TABLE = "demand_summaries"
LOCK = "demand-summaries"
"""Held while a summary is made, so that it cannot bring back a key that is being erased."""

_HOUR_SECONDS, _DAY_SECONDS = 3600, 86_400
_SETTLED_AFTER_SECONDS = 300
_EVER = datetime(1970, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
_DELETED_AT_ONCE = 5000
_ARRAYS = {
    "key": "keys",
    "low": "lows",
    "high": "highs",
    "busiest": "busiest_minutes",
    "requests": "request_counts",
    "minutes": "minute_counts",
    "charges": "charge_lists",
}


def query_keys(reports: PolicyReports, hours: Sequence[Hour], sql: str) -> list[tuple[Any, ...]]:
    """Run `sql`, which reads the table `by_key`: one row for each key in the `hours` of these reports."""
    hours = [hour for hour in hours if hour.listed_keys]
    while hours:
        stored, digests, rest = _stored(reports.store), [], set()
        for day in _days(hours):
            if _digest(day) in stored:
                digests.append(_digest(day))
            else:
                digests += [hour.digest for hour in day if hour.digest in stored]
                rest |= {hour for hour in day if hour.digest not in stored}
        parts = [_unpacked(digests)] if digests else []
        if rest:
            parts.append(f"SELECT {', '.join(_ARRAYS)} FROM ({reports.peaks_sql(_ranges(hours, rest))})")
        by_key = _merged(reports, " UNION ALL ".join(parts))
        rows = reports.store.query(f"WITH by_key AS ({by_key}) {sql}", reports.parameters)
        if _stored(reports.store).issuperset(digests):  # Or else one was deleted meanwhile, and may have been missed.
            return rows
    return []


def summarise(store: EventStore, now: float, stopping: threading.Event | None = None) -> None:
    """Make the summaries that are missing, the newest first, and delete those whose reports have changed or gone."""
    before, wanted, work = _stored(store), set(), []
    for terms in reported_policies(store, *_EVER, past_terms=True, plans=True, where=f"plan != '{CONTRACT}'"):
        reports, settled = PolicyReports(store, terms, *_EVER), now - terms.span_seconds - _SETTLED_AFTER_SECONDS
        for day in _days([hour for hour in reports.hours() if hour.listed_keys]):
            ended = [hour for hour in day if hour.start + _HOUR_SECONDS <= settled]
            is_whole = (day[0].start // _DAY_SECONDS + 1) * _DAY_SECONDS <= settled
            digests = {hour.digest for hour in ended} | ({_digest(day)} if is_whole else set())
            wanted |= digests
            if digests - before:
                work.append((reports, ended, is_whole))
    stale = sorted(before - wanted)
    for first in range(0, len(stale), _DELETED_AT_ONCE):
        delete_rows(store, TABLE, _among(stale[first : first + _DELETED_AT_ONCE]))
    for reports, ended, is_whole in sorted(work, key=lambda job: -job[1][0].start):
        if stopping and stopping.is_set():
            return
        with store.lock(LOCK):
            _summarise_day(reports, ended, is_whole)


def _summarise_day(reports: PolicyReports, hours: list[Hour], is_whole: bool) -> None:
    stored = _stored(reports.store)
    arrays = ", ".join(f"groupArray({name})" for name in _ARRAYS)

    def insert(digest: str, rows: str, ending: str) -> None:
        day = f"toDate({hours[0].start // _DAY_SECONDS})"
        sql = f"INSERT INTO {TABLE} SELECT {digest}, {day}, {arrays} FROM ({rows}) {ending} SETTINGS max_threads = 1"
        reports.store.command(sql, reports.parameters)

    if missing := [hour for hour in hours if hour.digest not in stored]:
        peaks = reports.peaks_sql(_ranges(hours, missing))
        rows = _merged(reports, f"SELECT *, intDiv(centre, {_HOUR_SECONDS}) AS hour FROM ({peaks})", "hour, key")
        place = f"indexOf({[hour.start // _HOUR_SECONDS for hour in missing]}, hour)"
        insert(f"CAST({[hour.digest for hour in missing]}, 'Array(UInt64)')[{place}]", rows, "GROUP BY hour")
    digests = [hour.digest for hour in hours]
    if is_whole and len(hours) > 1 and _digest(hours) not in stored:
        # Another process may have found an hour stale since, and deleted it.
        is_complete = f"(SELECT uniqExact(digest) FROM {TABLE} WHERE {_among(digests)}) = {len(digests)}"
        insert(str(_digest(hours)), _merged(reports, _unpacked(digests)), f"HAVING {is_complete}")


def _merged(reports: PolicyReports, parts: str, by: str = "key") -> str:
    """`charges` are a bucket's totals, each from one minute to another. Where none outruns the refill, one will do."""
    charges = "CAST([], 'Array(Tuple(UInt32, UInt32, UInt64))')"
    if refill := reports.terms.refill_per_minute:
        every = "groupArrayArray(part.charges)"
        as_one = f"[(arrayMin({every}.1), arrayMax({every}.2), requests)]"
        charges = f"if(busiest > {refill} OR minutes = 0, {every}, {as_one})"
    return f"""
        SELECT {by}, max(part.low) AS low, max(part.high) AS high, max(part.busiest) AS busiest,
               sum(part.requests) AS requests, sum(part.minutes) AS minutes, {charges} AS charges
        FROM ({parts}) AS part GROUP BY {by}"""


def _unpacked(digests: Collection[int]) -> str:
    return f"""
        SELECT {", ".join(_ARRAYS)} FROM (SELECT * FROM {TABLE} WHERE {_among(digests)} LIMIT 1 BY digest)
        ARRAY JOIN {", ".join(f"{array} AS {name}" for name, array in _ARRAYS.items())}"""


def _stored(store: EventStore) -> set[int]:
    return set(store.value(f"SELECT groupArray(digest) FROM {TABLE}"))


def _among(digests: Collection[int]) -> str:
    return f"digest IN ({','.join(map(str, digests))})"


def _days(hours: Sequence[Hour]) -> Iterator[list[Hour]]:
    return (list(day) for _, day in itertools.groupby(hours, lambda hour: hour.start // _DAY_SECONDS))


def _digest(hours: Sequence[Hour]) -> int:
    return sum(hour.digest for hour in hours) % 2**64


def _ranges(hours: Sequence[Hour], chosen: Collection[Hour]) -> list[tuple[int, int]]:
    """As few ranges of seconds as cover the `chosen` hours and no others."""
    runs = (list(run) for is_chosen, run in itertools.groupby(hours, chosen.__contains__) if is_chosen)
    return [(run[0].start, run[-1].start + _HOUR_SECONDS) for run in runs]
