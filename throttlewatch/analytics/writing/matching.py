"""Finds the refusals and requests that two reporters both saw. No I/O.

An observer is the logs, or the traces, of one service. Each refusal of a better reporter accounts for at most one of
each observer's, so what a proxy refused by itself is left over.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import groupby, product
from operator import attrgetter

from msgspec import Struct

from throttlewatch.analytics.writing.reporters import BEFORE_BACKEND, TRACE, rank_of
from throttlewatch.events import ALL_POLICIES, GATE_PREFIX, Rejection, Snapshot

TOLERANCE = timedelta(seconds=5)
"""How far apart two reporters may date one refusal."""
OBSERVED_SECONDS = 10
"""The interval of the snapshots that logs and traces give."""

EventId = tuple[str, int]
id_of: Callable[[object], EventId] = attrgetter("source", "seq")
_ts = attrgetter("ts")
_is_before_backend = re.compile(BEFORE_BACKEND).search
_is_private = re.compile(r"$|127\.|10\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.|::1$|f[cd]").match
_is_placeholder = re.compile(r"^:|[{<*(]").search


class MatchedRefusal(Struct, gc=False):
    ts: datetime
    source: str
    seq: int
    service: str
    policy: str
    endpoint: str
    partner_source: str
    partner_seq: int
    partner_service: str

    @property
    def partner(self) -> EventId:
        return self.partner_source, self.partner_seq


def _ids(event: Rejection) -> Iterable[str]:
    return filter(None, (event.trace_id, event.request_id))


def _hops(event: Rejection) -> Iterable[str]:
    return filter(None, (event.ip, *map(str.strip, event.forwarded_for.split(","))))


def _hints(event: Rejection) -> Iterable[str]:
    return filter(None, (event.user_agent, event.service))


def _sees_only_a_proxy(event: Rejection) -> bool:
    return not event.forwarded_for and bool(_is_private(event.ip))


Callers = Callable[[Rejection], Iterable[str]]
_SAME_CALLER: list[tuple[Callers, Callers]] = [
    (_ids, _ids),
    (lambda seen: [seen.ip], lambda kept: [kept.ip]),
    (_hops, _hops),
    (_hints, lambda kept: _hints(kept) if _sees_only_a_proxy(kept) else ()),
    (lambda seen: _hints(seen) if rank_of(seen.source) == TRACE and _sees_only_a_proxy(seen) else (), _hints),
]
"""Ways to name the caller of an observer's refusal and of its partner, the surest first."""


def match_refusals(
    held: Sequence[Rejection], stored: Sequence[Rejection], known: Sequence[MatchedRefusal]
) -> list[MatchedRefusal]:
    """The new matches. Those among `stored` were all made before, and a held refusal is the cheaper to drop."""
    matches = {id_of(match): match for match in known}
    for rank, service in sorted({_observer(event) for event in (*held, *stored) if rank_of(event.source)}):
        taken = {match.partner for match in matches.values() if _observer(match) == (rank, service)}
        taken |= {matches[partner].partner for partner in taken & matches.keys()}
        for own, others in (held, [*held, *stored]), (stored, held):
            left = [event for event in own if _observer(event) == (rank, service) and id_of(event) not in matches]
            better = [event for event in others if rank_of(event.source) < rank and id_of(event) not in matches]
            better = [event for event in better if not (rank_of(event.source) and _is_before_backend(event.policy))]
            gates = [event for event in better if event.source.startswith(GATE_PREFIX)]
            for is_before_backend, candidates in (False, better), (True, gates):
                alike = [event for event in left if bool(_is_before_backend(event.policy)) == is_before_backend]
                matches |= _pair(alike, candidates, taken)
    return list(matches.values())[len({*map(id_of, known)}) :]


def _observer(event: Rejection | Snapshot | MatchedRefusal) -> tuple[int, str]:
    return rank_of(event.source), event.service


def _pair(left: list[Rejection], candidates: list[Rejection], taken: set[EventId]) -> dict[EventId, MatchedRefusal]:
    """Each takes the earliest that is free, which pairs the most. Adds to `taken`."""
    found: dict[EventId, MatchedRefusal] = {}
    left, candidates = sorted(left, key=_ts), sorted(candidates, key=_ts)
    for callers_of_seen, callers_of_kept in _SAME_CALLER:
        left = [seen for seen in left if id_of(seen) not in found]
        free: dict[tuple[object, ...], deque[Rejection]] = defaultdict(deque)
        for kept in (candidates := [kept for kept in candidates if left and id_of(kept) not in taken]):
            for caller in callers_of_kept(kept):
                free[kept.method, kept.status, kept.path, caller].append(kept)
        for seen in left if free else ():
            for path, caller in product(_paths(seen.path), callers_of_seen(seen)):
                queue = free.get((seen.method, seen.status, path, caller))
                while queue and (id_of(queue[0]) in taken or queue[0].ts < seen.ts - TOLERANCE):
                    queue.popleft()
                if queue and (kept := queue[0]).ts <= seen.ts + TOLERANCE:
                    taken.add(id_of(kept))
                    found[id_of(seen)] = MatchedRefusal(
                        seen.ts, *id_of(seen), seen.service, seen.policy, seen.endpoint, *id_of(kept), kept.service
                    )
                    break
    return found


@lru_cache(maxsize=4096)
def _paths(path: str) -> Collection[str]:
    """As it is, and as a backend gets it from a proxy that strips a prefix."""
    return dict.fromkeys([path, *("/" + path.split("/", segments)[-1] for segments in (2, 3))])


def counted_elsewhere(
    snapshots: Sequence[Snapshot], matches: Iterable[MatchedRefusal], behind: Callable[[str], Collection[str]]
) -> dict[EventId, tuple[int, int]]:
    """For each snapshot of an observer, its requests and refusals that better reporters' snapshots count too.

    `behind` gives the services whose requests a service's observer sees. Earlier `snapshots` give theirs up first.
    """
    by_minute: dict[tuple[int, str, int], list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=_ts):
        by_minute[*_observer(snapshot), _interval(snapshot.ts, 60)].append(snapshot)
    refused: Counter[tuple[object, ...]] = Counter()
    for match in matches:
        partner, minute = (rank_of(match.partner_source), match.partner_service), _interval(match.ts, 60)
        if any((*partner, minute + offset) in by_minute for offset in (-1, 0, 1)):  # Or it sends no snapshots.
            for policy in (match.policy, ALL_POLICIES):
                refused[_observer(match), _interval(match.ts), policy, match.endpoint] += 1
    found: dict[EventId, tuple[int, int]] = {}
    for rank, service, minute in sorted(by_minute):
        others = product(range(rank), behind(service), [minute])
        better = [each for key in others for each in by_minute.get(key, ()) if each.policy == ALL_POLICIES]
        due, spare = deque(sorted(better, key=_ts)), Counter[str]()
        for interval, group in groupby(by_minute[rank, service, minute] if rank else (), lambda s: _interval(s.ts)):
            while due and _interval(due[0].ts) <= interval:
                other = due.popleft()
                spare[other.endpoint] += (other.requests or 0) - found.get(id_of(other), (0, 0))[0]
            rejected = {}
            for own in (rows := list(group)):
                rejected[id_of(own)] = _take(
                    refused, ((rank, service), interval, own.policy, own.endpoint), own.rejected
                )
            found |= _shares(rows, rejected, spare)
    return found


def _shares(
    rows: list[Snapshot], rejected: Mapping[EventId, int], spare: Counter[str]
) -> dict[EventId, tuple[int, int]]:
    """Admitted requests are only counted, so they are matched by endpoint. A policy's row keeps all that it saw."""
    totals = [row for row in rows if row.policy == ALL_POLICIES and row.requests]
    wanted = {id_of(row): max(0, (row.requests or 0) - row.rejected + rejected[id_of(row)]) for row in totals}
    requests = Counter({id_of(row): _take(spare, row.endpoint, wanted[id_of(row)]) for row in totals})
    for endpoint, row in product(sorted(+spare, key=lambda name: (-name.count("/"), -len(name), name)), totals):
        if (missing := wanted[id_of(row)] - requests[id_of(row)]) and _covers(endpoint, row.endpoint):
            requests[id_of(row)] += _take(spare, endpoint, missing)
    return {id: (max(requests[id], min(count, wanted.get(id, 0))), count) for id, count in rejected.items()}


def _take(counts: Counter, key: object, most: int) -> int:  # type: ignore[type-arg]
    counts[key] -= (count := min(counts[key], most))
    return count


def _interval(ts: datetime, seconds: int = OBSERVED_SECONDS) -> int:
    return int(ts.timestamp()) // seconds


@lru_cache(maxsize=65_536)
def _covers(pattern: str, endpoint: str) -> bool:
    """Whether a route or a policy's prefix, such as `/users/{name}`, may be another reporter's name for an endpoint."""
    wanted, segments = ([part for part in name.split("/") if part] for name in (pattern, endpoint))
    spare = len(segments) - len(wanted)

    def fits(part: str, segment: str) -> bool:
        return bool(part == segment or _is_placeholder(part) or (not spare and _is_placeholder(segment)))

    starts = range(spare + 1 if pattern else 0)
    return "other" in (pattern, endpoint) or any(all(map(fits, wanted, segments[start:])) for start in starts)
