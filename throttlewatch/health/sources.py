"""What is known of each source of live events: whether it is alive, and how far its data can be trusted. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import msgspec

from throttlewatch.events import DROP_COUNTS, HEARTBEAT_WAIT_SECONDS, Heartbeat
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS, to_milliseconds

SETTLE_MS = 3 * SECOND_MS
"""A minute is never judged sooner than this after its end, since a new source cannot be waited for."""
HEARTBEAT_WAIT_MS = HEARTBEAT_WAIT_SECONDS * SECOND_MS
"""How long past its due time a heartbeat is waited for. After that its source is silent."""
SNAPSHOT_WAIT_MS = 10 * SECOND_MS
"""The same for the next snapshot of a source with no heartbeats, which may simply have had no requests."""
OUTAGE_MS = 2 * MINUTE_MS
"""After this long without a look at the store, sources get time to deliver what they kept meanwhile."""
REPLACED_AFTER_MS = 15 * MINUTE_MS
FORGOTTEN_AFTER_MS = 7 * DAY_MS
LONGEST_LAG_MS = 2 * MINUTE_MS
_FOR_EVER_MS = 2**62


class Source(msgspec.Struct):
    """A field that a heartbeat has too is taken from the last one.

    It is stored as JSON: a new field needs a default, and a renamed one keeps its stored name.
    """

    service: str
    last_seq: int = msgspec.field(default=-1, name="seq")
    watermark_ms: int = msgspec.field(default=0, name="reach")  # Its data is complete up to here.
    # Between its heartbeats, or else its snapshots; 0 if it sends neither.
    period_ms: int = msgspec.field(default=0, name="period")
    sends_heartbeats: bool = msgspec.field(default=False, name="beats")
    last_seen_ms: int = msgspec.field(default=0, name="heard_at")
    catching_up: bool = False
    grace_until_ms: int = msgspec.field(default=0, name="excused_until")
    held_up_until_ms: int = 0  # Until then, silence or lateness may come of a stall of ours.
    first_sent_ms: int = 0  # Of the heartbeats that have been seen, on the source's clock.
    last_sent_ms: int = 0
    host: str = ""
    final: bool = False
    gate: bool = False
    degraded: bool = False
    store: str = ""
    misconfigurations: list[str] = []
    store_faults: list[str] = []
    quotas_since: int = 0
    quotas_lost_at_ms: int = 0
    dropped: int = 0
    dropped_at_ms: int | None = msgspec.field(default=None, name="dropped_at")

    @property
    def lag_ms(self) -> int:
        return self.last_seen_ms - self.watermark_ms - self.period_ms

    def take_heartbeat(self, row: Mapping[str, Any], seen_ms: int) -> None:
        self.last_sent_ms = to_milliseconds(row["ts"])
        self.first_sent_ms = self.first_sent_ms or self.last_sent_ms
        self.sends_heartbeats, self.last_seq, self.last_seen_ms = True, row["seq"], seen_ms
        self.watermark_ms, self.period_ms = to_milliseconds(row["complete_until"]), row["seconds"] * SECOND_MS
        if self.quotas_since and row["quotas_since"] not in (0, self.quotas_since):
            self.quotas_lost_at_ms = seen_ms
        for name in _FROM_HEARTBEAT:
            setattr(self, name, row[name])
        if (dropped := sum(row[name] for name in DROP_COUNTS)) > self.dropped:
            self.dropped, self.dropped_at_ms = dropped, seen_ms

    def awaited(self, now_ms: int) -> bool:
        wait = HEARTBEAT_WAIT_MS if self.sends_heartbeats else SNAPSHOT_WAIT_MS
        due = max(self.watermark_ms + self.period_ms + wait, self.grace_until_ms)
        return bool(self.period_ms) and not self.final and (self.catching_up or now_ms < due)

    def keeps_up_with(self, newest_ms: int, now_ms: int) -> bool:
        """Whether it is still sending, and no further behind the others than a heartbeat may be."""
        return (
            self.sends_heartbeats
            and not (self.final or self.overdue(now_ms))
            and newest_ms < self.watermark_ms + self.period_ms + HEARTBEAT_WAIT_MS
        )

    def overdue(self, now_ms: int) -> bool:
        return now_ms >= max(self.last_seen_ms + self.period_ms + HEARTBEAT_WAIT_MS, self.grace_until_ms)


_FROM_HEARTBEAT = set(Source.__struct_fields__) & set(Heartbeat.__struct_fields__)


class Liveness:
    """At one moment, which sources are alive."""

    def __init__(self, sources: Iterable[Source], now_ms: int) -> None:
        self._now_ms = now_ms
        self._carried_on_until_ms: dict[str, int] = defaultdict(int)
        for source in sources:
            if source.sends_heartbeats:
                until_ms = source.watermark_ms if source.final or source.overdue(now_ms) else _FOR_EVER_MS
                self._carried_on_until_ms[source.service] = max(self._carried_on_until_ms[source.service], until_ms)

    def of(self, source: Source) -> Literal["reporting", "stopped", "held up", "ended", "silent"]:
        """One that is `held up` is not heard because the pipeline itself is stalled.

        One that `ended` sent no final heartbeat, but another of its service carried on, so it pages nobody.
        """
        if source.final:
            return "stopped"
        if not source.overdue(self._now_ms):
            return "reporting"
        if self._now_ms < source.held_up_until_ms:
            return "held up"
        is_outlived = self._carried_on_until_ms[source.service] > source.watermark_ms + source.period_ms
        return "ended" if is_outlived else "silent"


def key_of(row: Mapping[str, Any]) -> str:
    return f"{row['source']} {row['service']}"


def update(
    sources: dict[str, Source],
    heartbeats: Iterable[Mapping[str, Any]],
    arrivals: Iterable[Mapping[str, Any]],
    now_ms: int,
    elapsed_ms: int,
) -> None:
    """Take in what was stored in the `elapsed_ms` since the last call. Old heartbeats change nothing."""
    reached = {key: source.watermark_ms for key, source in sources.items()}
    if elapsed_ms > OUTAGE_MS:
        for source in sources.values():
            if source.sends_heartbeats and (source.final or not source.overdue(now_ms - elapsed_ms)):
                source.grace_until_ms = now_ms + HEARTBEAT_WAIT_MS

    def source_of(row: Mapping[str, Any]) -> Source:
        return sources.setdefault(key_of(row), Source(row["service"]))

    for row in heartbeats:
        if row["seq"] > (source := source_of(row)).last_seq:
            source.take_heartbeat(row, now_ms)
    for row in arrivals:
        source = source_of(row)
        if not source.sends_heartbeats:
            source.last_seen_ms = now_ms
            source.period_ms = row["period"] or source.period_ms
            if row["period"] or not source.period_ms:
                source.watermark_ms = max(source.watermark_ms, row["reach"])
    for key, source in sources.items():
        source.catching_up = key in reached and source.watermark_ms - reached[key] > elapsed_ms + source.period_ms
    _find_lost_quotas(sources.values(), now_ms)
    _forget(sources, now_ms)


def _find_lost_quotas(sources: Collection[Source], now_ms: int) -> None:
    """A record of quotas that nobody uses any more was lost if a new one began around its end, or later."""
    by_service: dict[str, list[Source]] = defaultdict(list)
    for source in sources:
        if source.quotas_since:
            by_service[source.service].append(source)
    for own in by_service.values():
        running = [source for source in own if not (source.final or source.overdue(now_ms))]
        in_use = {source.quotas_since for source in running}
        for old in own:
            if old.quotas_since not in in_use:
                after_ms = max(old.quotas_since, old.last_sent_ms - REPLACED_AFTER_MS)
                for new in (source for source in running if source.quotas_since > after_ms):
                    new.quotas_lost_at_ms, old.quotas_since = now_ms, 0


def hold_up(sources: Iterable[Source], now_ms: int) -> None:
    """The pipeline is stalled, so no source is at fault for what fails to arrive, unless it was silent before."""
    lately_ms = now_ms - HEARTBEAT_WAIT_MS // 2
    for source in sources:
        if lately_ms < source.held_up_until_ms or not source.overdue(lately_ms):
            source.held_up_until_ms = now_ms + HEARTBEAT_WAIT_MS


def _forget(sources: dict[str, Source], now_ms: int) -> None:
    """A source that others have outlived is dropped soon. A service's last one, or last gate, stays a week."""
    newest: dict[tuple[str, bool], int] = defaultdict(int)
    for source in sources.values():
        outlives = 0 if source.final or not source.sends_heartbeats else HEARTBEAT_WAIT_MS
        newest[source.service, source.gate] = max(newest[source.service, source.gate], source.watermark_ms - outlives)
    with_quotas = sorted((each for each in sources.values() if each.quotas_since), key=lambda each: each.last_seen_ms)
    last_with_quotas = {source.service: source for source in with_quotas}
    for key, source in list(sources.items()):
        replaced = (source.final and not source.gate) or source.watermark_ms < newest[source.service, source.gate]
        replaced &= not (source.final and last_with_quotas.get(source.service) is source)  # The next may lack them.
        if now_ms - source.last_seen_ms > (REPLACED_AFTER_MS if replaced else FORGOTTEN_AFTER_MS):
            del sources[key]


class Watermarks:
    """At one moment, how far the data of each service reaches."""

    def __init__(self, sources: Collection[Source], now_ms: int) -> None:
        self._settled = now_ms - SETTLE_MS
        groups: dict[str | None, list[Source]] = {None: list(sources)}
        for source in sources:
            groups.setdefault(source.service, []).append(source)
        self._complete: dict[str | None, int] = {}
        self._seen: dict[str, int] = {}
        for service, own in groups.items():
            # When all of them lag, the present is no guide to which minute is only partly here.
            newest_ms = max((source.watermark_ms for source in own), default=now_ms)
            awaited = (
                source.watermark_ms
                for source in own
                if source.awaited(now_ms) or source.keeps_up_with(newest_ms, now_ms)
            )
            self._complete[service] = min([self._settled, *awaited])
            if service is not None and not all(source.final for source in own):
                self._seen[service] = max(
                    min(source.watermark_ms, source.last_seen_ms) for source in own
                )  # A clock may be ahead.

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
