"""What is known of each source of live events, and so how far each service's data can be trusted. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from throttlewatch.alerts.settings import DAY_MS, MINUTE_MS, SECOND_MS

SETTLE = 3 * SECOND_MS
"""A minute is never judged sooner than this after its end, since a new source cannot be waited for."""
HEARTBEAT_WAIT = MINUTE_MS
"""How long past its due time a heartbeat is waited for. After that its source is silent."""
SNAPSHOT_WAIT = 10 * SECOND_MS
"""The same for the next snapshot of a source with no heartbeats, which may simply have had no requests."""
OUTAGE = 2 * MINUTE_MS
"""After this long without a look at the store, sources get time to deliver what they kept meanwhile."""
REPLACED_AFTER = 15 * MINUTE_MS
FORGOTTEN_AFTER = 7 * DAY_MS


class Source(msgspec.Struct):
    service: str
    seq: int = -1
    reach: int = 0  # Its data is complete up to here.
    period: int = 0  # Between its heartbeats, or else its snapshots; 0 if it sends neither.
    beats: bool = False
    heard_at: int = 0
    catching_up: bool = False
    excused_until: int = 0
    host: str = ""
    final: bool = False
    degraded: bool = False
    dropped: int = 0
    dropped_at: int | None = None

    def awaited(self, now: int) -> bool:
        wait = HEARTBEAT_WAIT if self.beats else SNAPSHOT_WAIT
        due = max(self.reach + self.period + wait, self.excused_until)
        return bool(self.period) and not self.final and (self.catching_up or now < due)

    def keeps_up_with(self, front: int, now: int) -> bool:
        """Whether it is still sending, and no further behind the others than a heartbeat may be."""
        return (
            self.beats and not (self.final or self.unheard(now)) and front < self.reach + self.period + HEARTBEAT_WAIT
        )

    def silent(self, now: int) -> bool:
        return self.beats and not self.final and self.unheard(now)

    def unheard(self, now: int) -> bool:
        return now >= max(self.heard_at + self.period + HEARTBEAT_WAIT, self.excused_until)


def update(
    sources: dict[str, Source],
    heartbeats: Iterable[Mapping[str, Any]],
    arrivals: Iterable[Mapping[str, Any]],
    now: int,
    elapsed: int,
) -> None:
    """Take in what was stored during the `elapsed` time since the last call. Old heartbeats change nothing."""
    reached = {key: source.reach for key, source in sources.items()}
    if elapsed > OUTAGE:
        for source in sources.values():
            if source.beats and not source.silent(now - elapsed):
                source.excused_until = now + HEARTBEAT_WAIT

    def source_of(row: Mapping[str, Any]) -> Source:
        return sources.setdefault(f"{row['source']} {row['service']}", Source(row["service"]))

    for row in heartbeats:
        source = source_of(row)
        if row["last_seq"] > source.seq:
            source.beats, source.seq, source.heard_at = True, row["last_seq"], now
            source.reach, source.period, source.host = row["reach"], row["period"], row["last_host"]
            source.final, source.degraded = row["is_final"], row["is_degraded"]
            if row["dropped"] > source.dropped:
                source.dropped, source.dropped_at = row["dropped"], now
    for row in arrivals:
        source = source_of(row)
        if not source.beats:
            source.heard_at = now
            source.period = row["period"] or source.period
            if row["period"] or not source.period:
                source.reach = max(source.reach, row["reach"])
    for key, source in sources.items():
        source.catching_up = key in reached and source.reach - reached[key] > elapsed + source.period
    _forget(sources, now)


def _forget(sources: dict[str, Source], now: int) -> None:
    """A source that others have outlived is dropped soon. A service's last one is remembered for a week."""
    newest: dict[str, int] = defaultdict(int)
    for source in sources.values():
        outlives = 0 if source.final or not source.beats else HEARTBEAT_WAIT
        newest[source.service] = max(newest[source.service], source.reach - outlives)
    for key, source in list(sources.items()):
        replaced = source.final or source.reach < newest[source.service]
        if now - source.heard_at > (REPLACED_AFTER if replaced else FORGOTTEN_AFTER):
            del sources[key]


class Horizons:
    """At one moment, how far the data of each service reaches."""

    def __init__(self, sources: Collection[Source], now: int) -> None:
        self._settled = now - SETTLE
        groups: dict[str | None, list[Source]] = {None: list(sources)}
        for source in sources:
            groups.setdefault(source.service, []).append(source)
        self._complete: dict[str | None, int] = {}
        self._seen: dict[str, int] = {}
        for service, own in groups.items():
            # When all of them lag, the present is no guide to which minute is only partly here.
            front = max((source.reach for source in own), default=now)
            awaited = (source.reach for source in own if source.awaited(now) or source.keeps_up_with(front, now))
            self._complete[service] = min([self._settled, *awaited])
            if service is not None and not all(source.final for source in own):
                self._seen[service] = max(min(source.reach, source.heard_at) for source in own)  # A clock may be ahead.

    def complete_until(self, service: str | None = None) -> int:
        """Nothing more is waited for, up to this time, from the service or from all of them taken as one."""
        return self._complete.get(service, self._settled)

    def earliest(self) -> int:
        """The lowest `complete_until` of any service."""
        return min(self._complete.values())

    def seen_until(self, services: Collection[str]) -> int:
        """Up to this time, having no breach means that there was none, and not that the data stopped."""
        if not services:
            return min(self.complete_until(), max(self._seen.values(), default=self._settled))
        return min(min(self.complete_until(service), self._seen.get(service, self._settled)) for service in services)
