"""Settles held events, so that a request counts once whoever saw it, and in whichever order they reported it.

What a better reporter displaces is deleted before that reporter's events are stored, so no count is ever doubled.
Every step can be repeated, and an event leaves the queue last, so a pass that is cut off is finished by the next.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing import held_events
from throttlewatch.analytics.writing.batch import transpose
from throttlewatch.analytics.writing.held_events import HELD, MARK_SQL, MAY_MATCH_SQL, ReportedEvent, between
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.maintenance import delete_events
from throttlewatch.analytics.writing.matching import (
    TOLERANCE,
    EventId,
    MatchedRefusal,
    counted_elsewhere,
    id_of,
    match_refusals,
)
from throttlewatch.analytics.writing.reporters import LIMITER, RANK_SQL, RANKS, rank_of
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import ALL_POLICIES, HEARTBEAT_WAIT_SECONDS, Rejection, Snapshot, encode_lines

LONGEST_HOLD_SECONDS = 120
LOCK = "reconcile"

_EVENTS_AT_ONCE = 200_000
_MINUTE = timedelta(minutes=1)
_CONTESTED = f"""
    ({MARK_SQL}, intDiv(toInt64(ts), 10), {RANK_SQL}) IN (
        SELECT mark, intDiv(toInt64(ts), 10) + arrayJoin([-1, 0, 1]), arrayJoin({list(RANKS)}) AS other
        FROM {HELD} AND kind = 'rejections' AND other != {RANK_SQL})
    OR (source, seq) IN (SELECT source, seq FROM {HELD} AND kind = 'rejections')"""
_AWAITED = f"""
    SELECT {RANK_SQL}, service, toInt64(max(complete_until)), max(seconds) FROM heartbeats
    WHERE stored_at > now() - {HEARTBEAT_WAIT_SECONDS} - 60 AND origin = 'live' GROUP BY source, service
    HAVING NOT max(final) AND max(stored_at) > now() - {HEARTBEAT_WAIT_SECONDS} - max(seconds)"""


class Reconciler:
    """Any number of processes may run one."""

    def __init__(self, store: EventStore, clock: Callable[[], float] = time.time) -> None:
        self._store, self._clock, self._writer = store, clock, EventWriter(store, clock)

    def run(self, once_held_for_seconds: float = 0) -> bool:
        """Settle all that is due: history at once, and live events when the other reporters have had their time.

        Returns whether anything was held.
        """
        waited = f" AND held_at <= {self._clock() - once_held_for_seconds}" if once_held_for_seconds else ""
        if any_held := bool(self._store.value(f"SELECT count() FROM {HELD}{waited}")):
            with self._writer.recording_outcome("held_events"), self._store.lock(LOCK):
                while held := held_events.read_held(self._store, _EVENTS_AT_ONCE):
                    if not self._settle(held) or len(held) < _EVENTS_AT_ONCE:
                        break
        return any_held

    def retract(self, table: str, source: str, seqs: Sequence[int], start: datetime, end: datetime) -> None:
        """Take back an observer's events of that time. Their partners may account for its other refusals instead."""
        store, during = self._store, between(start, end)
        with store.lock(LOCK):
            delete_events(store, "held_events", source, seqs, f"kind = '{table}'")
            delete_events(store, table, source, seqs)
            if table == "rejections" and store.value(f"SELECT count() FROM matched_refusals WHERE {during}"):
                observed = f"{during} AND {RANK_SQL} != {LIMITER} AND {MAY_MATCH_SQL}"
                delete_events(store, "matched_refusals", source, seqs)
                held_events.hold(store, held_events.read_stored(store, table, observed))

    def _settle(self, held: list[ReportedEvent]) -> int:
        refusals = [each for each in held if type(each.event) is Rejection]
        matched: set[EventId] = set()
        changed: list[Snapshot | MatchedRefusal] = []
        for start, end, events in _by_day(each.event for each in refusals):
            matches, displacing = self._match(events, start - TOLERANCE, end + TOLERANCE)
            matched.update(map(id_of, matches))
            changed += displacing
        due = self._due([each for each in held if id_of(each.event) not in matched or type(each.event) is Snapshot])
        counts = {id_of(each.event): each for each in due if type(each.event) is Snapshot}
        due = [each for each in due if type(each.event) is Rejection]
        self._release("rejections", due)
        for start, end, events in _by_day([*changed, *(each.event for each in counts.values())]):
            start, end = (moment.replace(second=0, microsecond=0) for moment in (start, end))
            due += self._recount({event.service for event in events}, start, end + _MINUTE, held, counts.keys())
        due += [each for each in refusals if id_of(each.event) in matched]
        held_events.hold(self._store, due, is_held=False)
        return len(due)

    def _match(
        self, held: list[Rejection], start: datetime, end: datetime
    ) -> tuple[list[MatchedRefusal], list[MatchedRefusal]]:
        """The matches of that time, and those of them that may change snapshots which are stored."""
        near = f"{between(start, end)} AND {MAY_MATCH_SQL} AND ({_CONTESTED})"
        stored = {id_of(each.event): each for each in held_events.read_stored(self._store, "rejections", near)}
        matches, ids = self._matches(start - TOLERANCE, end + TOLERANCE), set(map(id_of, held))
        if new := match_refusals(held, [each.event for id, each in stored.items() if id not in ids], matches):
            self._store.insert("matched_refusals", encode_lines(new), {"date_time_input_format": "best_effort"})
        matches += new
        self._delete("rejections", [stored[id] for id in stored.keys() & map(id_of, matches)])
        return matches, [match for match in matches if id_of(match) in stored or match.partner in ids]

    def _matches(self, start: datetime, end: datetime) -> list[MatchedRefusal]:
        sql = f"SELECT {', '.join(MatchedRefusal.__struct_fields__)} FROM matched_refusals WHERE {between(start, end)}"
        return [MatchedRefusal(*row) for row in self._store.query(sql, settings=held_events.PLAIN_READ)]

    def _behind(self, start: datetime, end: datetime) -> dict[str, set[str]]:
        behind: dict[str, set[str]] = defaultdict(set)
        for service, other in held_events.read_links(self._store, start, end):
            behind[service] |= {service, other}
        return dict(behind)

    def _due(self, held: list[ReportedEvent]) -> list[ReportedEvent]:
        """A refusal waits for better reporters to reach its time, and a snapshot for them to vouch for its interval."""
        now, waiting, due = self._clock(), [], []
        for each in held:
            if (
                each.origin != "live"
                or not rank_of(each.event.source)
                or abs(now - each.held_at) > LONGEST_HOLD_SECONDS
            ):
                due.append(each)
            elif now - each.held_at >= held_events.HOLD_SECONDS:
                waiting.append(each)
        if not waiting:
            return due
        times = [each.event.ts for each in waiting]
        behind, awaited = self._behind(min(times), max(times)), self._store.query(_AWAITED)
        reach: dict[tuple[int, str, bool], float] = {}
        for each in waiting:
            rank, service, is_refusal = key = (
                rank_of(each.event.source),
                each.event.service,
                type(each.event) is Rejection,
            )
            if key not in reach:
                better = (row for row in awaited if row[0] < rank and row[1] in behind.get(service, [service]))
                reach[key] = min((until + is_refusal * period for *_, until, period in better), default=float("inf"))
            if each.event.ts.timestamp() + getattr(each.event, "seconds", 0) <= reach[key]:
                due.append(each)
        return due

    def _recount(
        self, services: set[str], start: datetime, end: datetime, held: list[ReportedEvent], due: Collection[EventId]
    ) -> list[ReportedEvent]:
        """Store the due snapshots of these minutes, and rewrite those that must give up more. Returns both."""
        behind, last = self._behind(start, end), end - timedelta(milliseconds=1)
        names = ", ".join(map(string_literal, services.union(*behind.values())))
        stored = held_events.read_stored(
            self._store,
            "snapshots",
            f"{between(start - _MINUTE, last + _MINUTE)} AND service IN ({names}) AND origin != 'replay' "
            f"AND (policy = '{ALL_POLICIES}' OR {RANK_SQL} != {LIMITER} AND {between(start, last)})",
        )
        rows = {id_of(each.event): each for each in stored}
        for each in sorted(held, key=lambda each: each.held_at):
            if type(each.event) is Snapshot:
                rows.setdefault(id_of(each.event), each)
        snapshots = [each.event for each in rows.values()]
        shares = counted_elsewhere(snapshots, self._matches(start, last), lambda name: behind.get(name, [name]))
        rows = {id: each for id, each in rows.items() if start <= each.event.ts < end}
        outdated = [each for id, each in rows.items() if each.elsewhere not in (None, shares.get(id, (0, 0)))]
        settled = {id_of(each.event): each for each in outdated} | {id: rows[id] for id in rows.keys() & due}
        held_events.hold(self._store, outdated)
        self._delete("snapshots", outdated)
        self._release("snapshots", [replace(each, elsewhere=shares.get(id, (0, 0))) for id, each in settled.items()])
        return list(settled.values())

    def _delete(self, table: str, events: list[ReportedEvent]) -> None:
        by_source = defaultdict(list)
        for each in events:
            by_source[each.event.source].append(each.event)
        for source, own in by_source.items():
            during = between(min(event.ts for event in own), max(event.ts for event in own))
            delete_events(self._store, table, source, [event.seq for event in own], during)
        if table == "snapshots" and (live := [each for each in events if each.origin == "live"]):
            self._store.counters.add_traffic(_rows(live), sign=-1)

    def _release(self, table: str, events: list[ReportedEvent]) -> None:
        if events:
            self._writer.write_rows(table, _rows(events))


def _rows(reported: list[ReportedEvent]) -> pa.Table:
    events, columns = [each.event for each in reported], {"origin": pa.array(each.origin for each in reported)}
    if type(events[0]) is Snapshot:
        shares = [each.elsewhere or (0, 0) for each in reported]
        events = [
            replace(event, requests=event.requests and event.requests - requests, rejected=event.rejected - rejected)
            for event, (requests, rejected) in zip(events, shares, strict=True)
        ]
        for name, column in zip(("requests", "rejected"), zip(*shares, strict=True), strict=True):
            columns[f"{name}_elsewhere"] = pa.array(column, pa.uint64())
    rows = pa.table(transpose(events, type(events[0])))
    return pa.table([*rows.columns, *columns.values()], [*rows.column_names, *columns])


def _by_day(events: Iterable[Any]) -> Iterable[tuple[datetime, datetime, list[Any]]]:
    """With the first time and the last, so that one old event does not make a pass read all that came since."""
    for _, group in groupby(sorted(events, key=lambda event: event.ts), lambda event: event.ts.date()):
        own = list(group)
        yield own[0].ts, own[-1].ts, own
