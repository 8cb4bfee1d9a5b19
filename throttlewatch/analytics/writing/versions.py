"""Which version of its policies a service had at each time, from the reports of workers that may disagree."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, TypeVar

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.times import DAY_MS, MINUTE_MS

Value = TypeVar("Value", bound=Hashable)

RESTART_MS = 5 * MINUTE_MS
"""A version that is back within this time was only restarting."""
SILENCE_MS = 90_000
"""A source that stopped without a final report is taken to have run for this long after its last sign of life."""
_CONTEXT_MS = 7 * DAY_MS
"""How much is read before a service's last report before a range. Running sources repeat theirs within it."""

_RUNS = f"""
SELECT service, version, arraySort(groupArray(began)), max(seen), max(ended) FROM (
    SELECT *, sum(began > reach) OVER (PARTITION BY service, version ORDER BY began) AS run FROM (
        SELECT *, max(ended) OVER (
            PARTITION BY service, version ORDER BY began ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reach
        FROM (
            SELECT service, version, began, leadInFrame(began) OVER (
                       PARTITION BY service, source ORDER BY began
                       ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) AS replaced,
                   greatest(began, multiIf(replaced > 0, replaced, is_final, last, greatest(last, beat))) AS seen,
                   if(replaced > 0 OR is_final, seen, seen + {SILENCE_MS}) AS ended
            FROM (
                SELECT service, source, toUnixTimestamp64Milli(since) AS began, argMax(version, seq) AS version,
                       toUnixTimestamp64Milli(max(ts)) AS last, max(final) AS is_final
                FROM policy_reports WHERE has({{services:Array(String)}}, service) AND toUnixTimestamp64Milli(ts)
                    >= transform(service, {{services:Array(String)}}, {{firsts:Array(Int64)}}, toInt64(0))
                GROUP BY service, source, since
            ) AS spans ANY LEFT JOIN (
                SELECT source, toUnixTimestamp64Milli(max(ts)) AS beat FROM heartbeats GROUP BY source
            ) AS beats USING source)))
GROUP BY service, version, run ORDER BY service, min(began), version"""


class Version(NamedTuple):
    release: str
    profile: str
    config: str


@dataclass(eq=False)
class Run:
    """A stretch of time, in milliseconds, in which some worker always had one version."""

    version: int
    starts: list[int]
    """When each worker took it up, in order."""
    seen: int
    """The last sign of life."""
    ended: int


def read_runs(store: EventStore, services: Collection[str] = (), since_ms: int = 0) -> dict[str, list[Run]]:
    """By service, oldest first: those of the named services, or of all, that bear on the time from `since_ms` on."""
    latest = store.query(
        f"""SELECT service, toUnixTimestamp64Milli(maxIf(ts, toUnixTimestamp64Milli(ts) < {since_ms:d}))
            FROM policy_reports GROUP BY service"""
    )
    firsts = {service: last - _CONTEXT_MS for service, last in latest if service in services or not services}
    found = defaultdict(list)
    if firsts:
        for service, *run in store.query(_RUNS, {"services": list(firsts), "firsts": list(firsts.values())}):
            found[service].append(Run(*run))
    return found


def read_versions(store: EventStore, versions: Collection[int]) -> dict[int, Version]:
    rows = store.query(
        """SELECT version, release, profile, config FROM policy_reports WHERE (service, ts, version) IN (
               SELECT any((service, ts, version)) FROM policy_reports
               WHERE version IN {versions:Array(UInt64)} GROUP BY version)""",
        {"versions": list(versions)},
    )
    return {version: Version(*rest) for version, *rest in rows}


def succession(runs: Sequence[Run], values: Mapping[int, Value]) -> Iterator[tuple[int, Value]]:
    """Each value that the service had in turn, with its time. Versions that have none in `values` are left out.

    A new value takes over when its first worker starts. While an older one still runs beside it, that one's restarts
    change nothing: it takes over again only once the last worker with the new value has stopped.
    """
    runs = [run for run in runs if run.version in values]
    moments = [(run.starts[0], False, run) for run in runs] + [(run.ended, True, run) for run in runs]
    running: list[Run] = []
    stopped: dict[Value, int] = {}
    current: Value | None = None
    changed_at = 0
    for at, is_end, run in sorted(moments, key=lambda moment: moment[:2]):
        value = successor = values[run.version]
        if is_end:
            running.remove(run)
            stopped[value] = at
        present = {values[each.version] for each in running}
        if not is_end:
            running.append(run)
            if current in present and (value in present or at - stopped.get(value, -inf) <= RESTART_MS):
                continue
        elif value != current or value in present or not running:
            continue
        else:
            back = min((one.starts[0] for one in runs if values[one.version] == value and one.ended > at), default=inf)
            if not (heir := next((one for one in reversed(running) if _takes_over(one, run, back)), None)):
                continue
            del stopped[value]  # It was withdrawn, so its return is a change.
            successor, at = values[heir.version], max(run.seen, heir.starts[0])
        if successor != current:
            current, changed_at = successor, max(at, changed_at + 1)
            yield changed_at, successor


def _takes_over(older: Run, stopped: Run, back: float) -> bool:
    """Whether `stopped`, whose value is `back` at that time, was rolled back. Else it restarted, or both shut down."""
    if back <= stopped.ended + RESTART_MS and older.seen > back + RESTART_MS:
        return False
    next_start = bisect_left(older.starts, stopped.seen - MINUTE_MS)
    was_replaced = next_start < len(older.starts) and older.starts[next_start] < min(back, stopped.ended + MINUTE_MS)
    was_outlived = older.seen >= stopped.ended + MINUTE_MS and back > stopped.ended + RESTART_MS
    return was_outlived or (was_replaced and older.seen >= stopped.ended)
