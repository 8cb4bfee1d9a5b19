"""Storing a replay: apart from real events, and in place of any earlier replay of the same log."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.changes import record_changes
from throttlewatch.analytics.writing.log_ledger import has_rows, replayed_requests
from throttlewatch.analytics.writing.maintenance import delete_rows, delete_sources
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Event, Sink
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.replay.plans import CallerPlans
from throttlewatch.replay.simulation import ReplayResult, simulate

EVENTS_IN_A_WRITE = 25_000
_TELLING_COUNTS = 10


def require_no_real_events(store: EventStore) -> None:
    if has_rows(store, replayed=False):
        place = "the ClickHouse database" if store.url else store.data
        advice = "set `clickhouse` to another database" if store.url else "give the replay its own --data directory"
        raise ThrottlewatchError(f"{place} holds real events, which simulated ones would falsify: {advice}")


def store_replay(
    store: EventStore,
    batches: Iterable[Sequence[Entry]],
    opening: Sequence[str],
    config: LimiterConfig,
    plans: CallerPlans | None = None,
) -> tuple[ReplayResult, bool]:
    """Returns the outcome, and whether it replaced another. One that fails leaves the store as it was.

    A log is known by its `opening` lines, so it is the same after it has grown or been compressed.
    """
    names = [_name(opening[:count]) for count in range(1, len(opening) + 1)]
    source = f"{names[-1]}-{secrets.token_hex(4)}"
    with store.lock("replay"):
        require_no_real_events(store)
        try:
            with replay_sink(store) as sink:
                outcome = simulate(batches, config, sink, source, plans)
            others = replayed_requests(store)
        except BaseException:
            _remove(store, [source])
            raise
        own = others.pop(source, {})
        earlier = [name for name in others if name.partition("-")[0] in names or _share_lines(own, others[name])]
        _remove(store, earlier)
        return outcome, bool(earlier)


def _remove(store: EventStore, sources: Sequence[str]) -> None:
    """With the changes that only their policies made."""
    if delete_sources(store, sources) and delete_rows(store, "change_entries", "kind != 'mark'"):
        record_changes(store)


def _share_lines(one: Mapping[int, int], other: Mapping[int, int]) -> bool:
    """Whether two logs, given as requests by minute, agree too well where they overlap to be those of two servers."""
    if not one or not other:
        return False
    start, end = max(min(one), min(other)), min(max(one), max(other))
    minutes = [minute for minute in {*one, *other} if start < minute < end]
    agreeing = [one[minute] for minute in minutes if one.get(minute) == other.get(minute)]
    return len(agreeing) >= 0.95 * len(minutes) and len(set(agreeing)) >= _TELLING_COUNTS


@contextmanager
def replay_sink(store: EventStore) -> Iterator[Sink]:
    """Stores events with the origin `replay`. The last are written when the sink is closed."""
    with ThreadPoolExecutor(1) as executor:
        yield _StoreSink(store, executor)


def _name(lines: Sequence[str]) -> str:
    return "replay:" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:24]


class _StoreSink:
    """Writes one batch while the next is being simulated."""

    def __init__(self, store: EventStore, executor: ThreadPoolExecutor) -> None:
        self._writer = EventWriter(store)
        self._executor = executor
        self._held: list[Event] = []
        self._writing: Future[object] | None = None

    def send(self, events: Sequence[Event]) -> None:
        self._held += events
        if len(self._held) >= EVENTS_IN_A_WRITE:
            self._write()

    def dropped(self) -> tuple[int, int]:
        return 0, 0

    def close(self) -> None:
        self._write()
        self._wait()

    def _write(self) -> None:
        self._wait()
        events, self._held = self._held, []
        self._writing = self._executor.submit(self._writer.write_events, events, "replay")

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()
