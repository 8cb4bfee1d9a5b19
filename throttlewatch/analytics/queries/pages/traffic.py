"""Requests against rejections: in total, over time, and for each endpoint and policy.

Rejections are counted from their events. Requests, and so rates, come from snapshots.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.scope import MINUTE_SECONDS, NO_ENDPOINT, Scope
from throttlewatch.events import ALL_POLICIES

Part = Literal["endpoint", "policy"]

# The bins of the `by_hour` projection. -1 holds rejections that gave no wait.
_WAIT_BINS = [-1, 0, 1, 2, 5, 10, 30, 60, 300, 900, 3600]
_SNAPSHOT_SUMS = "sum(requests) AS asked, sum(rejected) AS refused, sum(would_reject) AS would_refuse"


@dataclass
class Counts:
    """`requests` is None where no snapshot knows it, and a lower bound if `requests_partial`.

    `counted` is the rejections according to snapshots. It passes `rejections` where events were dropped or thinned.
    """

    requests: int | None = None
    requests_partial: bool = False
    rejections: int = 0
    log_only: int = 0
    counted: int = 0
    _refused_of_known: int = 0
    _would_refuse_of_known: int = 0

    def add(self, row: dict[str, Any]) -> None:
        if "enforced" in row:
            self.rejections += row["events"] if row["enforced"] else 0
            self.log_only += 0 if row["enforced"] else row["events"]
            return
        self.counted += row["refused"]
        if row["unknown"]:
            self.requests_partial = True
        else:
            self.requests = (self.requests or 0) + row["asked"]
            self._refused_of_known += row["refused"]
            self._would_refuse_of_known += row["would_refuse"]

    def report(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in vars(self).items() if not name.startswith("_")},
            "rate": self._refused_of_known / self.requests if self.requests else None,
            "log_only_rate": self._would_refuse_of_known / self.requests if self.requests else None,
        }


def totals(store: EventStore, scope: Scope) -> dict[str, Any]:
    return _total(_rows(store, scope))


def timeline(store: EventStore, scope: Scope, most_buckets: int = 150) -> dict[str, Any]:
    """Each figure of `totals` as a series over `times`, the starts of buckets of `step` seconds."""
    step = _step(store, scope, most_buckets)
    rows = _rows(store, scope, step=step)
    return {"step": step, "times": list(scope.buckets(step)), "total": _total(rows), **_series(rows, scope, step)}


def breakdown(store: EventStore, scope: Scope, by: Part, limit: int) -> dict[str, Any]:
    """The `limit` endpoints or policies with the most rejections, then the most requests, each with its series."""
    step = _step(store, scope, 36)
    groups = defaultdict(list)
    for row in _rows(store, scope, by, step):
        groups[row["service"], row[by]].append(row)
    parts = [{"service": service, "name": name, **_total(rows)} for (service, name), rows in sorted(groups.items())]
    # A log's name for an endpoint is left with nothing where a limiter counts its requests under another.
    parts = [part for part in parts if part["requests"] != 0 or part["rejections"] or part["log_only"]]
    parts.sort(key=lambda part: (part["rejections"], part["log_only"], part["requests"] or 0), reverse=True)
    for part in parts[:limit]:
        part["trend"] = _series(groups[part["service"], part["name"]], scope, step)
    return {"by": by, "step": step, "times": list(scope.buckets(step)), "count": len(parts), "rows": parts[:limit]}


def waits(store: EventStore, scope: Scope) -> dict[str, Any]:
    """Rejections by `Retry-After` and time: `counts[i][j]` is for `bins[i]`, from and below so many seconds."""
    step = scope.step(150)
    wait = f"roundDown(ifNull(retry_after, -1), {_WAIT_BINS}) AS wait"
    cells = narrow(store, scope).rollup("rejections", wait, "count() AS events", step=step, also="enforced")
    counts: dict[tuple[int, int], int] = defaultdict(int)
    for row in scope.query_hours(store, f"SELECT * FROM {cells}"):
        counts[row["wait"], row["bucket"]] += row["events"]
    return {
        "step": step,
        "times": list(scope.buckets(step)),
        "bins": list(pairwise([*_WAIT_BINS[1:], None])),
        "counts": [[counts[low, bucket] for bucket in scope.buckets(step)] for low in _WAIT_BINS[1:]],
        "without_wait": sum(count for (low, _), count in counts.items() if low < 0),
    }


def choices(store: EventStore, scope: Scope, most: int = 500) -> dict[str, list[str]]:
    """The services, policies and endpoints seen in the range, for the filters to offer."""
    everything = scope.only()
    keys = "service, policy, endpoint"
    rows = everything.query_hours(
        store,
        f"SELECT {keys} FROM {everything.rollup('rejections', keys, 'count()')} UNION DISTINCT "
        f"SELECT {keys} FROM {everything.rollup('snapshots', keys, 'sum(rejected)')}",
    )
    rows = [row | {"endpoint": row["endpoint"] or NO_ENDPOINT} for row in rows]
    chosen = [row for row in rows if row["service"] == scope.filters.get("service", row["service"])]
    return {
        name: sorted({row[name] for row in among} - {"", ALL_POLICIES})[:most]
        for name, among in (("service", rows), ("policy", chosen), ("endpoint", chosen))
    }


def _step(store: EventStore, scope: Scope, most_buckets: int) -> int:
    """A bucket shorter than the snapshots' interval would get all of that interval's requests."""
    step = scope.step(most_buckets)
    if step >= MINUTE_SECONDS or not scope.has_traffic:
        return step
    [found] = scope.query(store, f"SELECT countIf({step} % seconds != 0) AS longer FROM snapshots WHERE {scope.where}")
    return MINUTE_SECONDS if found["longer"] else step


def _rows(store: EventStore, scope: Scope, by: Part | None = None, step: int | None = None) -> list[dict[str, Any]]:
    keys = f"service, {by}, " if by else ""
    rejections = narrow(store, scope).rollup("rejections", keys + "enforced", "count() AS events", step=step)
    rows = scope.query_hours(store, f"SELECT * FROM {rejections}")
    if scope.has_traffic:
        once = f"policy != '{ALL_POLICIES}'" if by == "policy" else scope.each_request_once
        snapshots = scope.rollup(
            "snapshots", keys + "isNull(requests) AS unknown", _SNAPSHOT_SUMS, step=step, also=once
        )
        rows += scope.query_hours(store, f"SELECT * FROM {snapshots}")
    return rows


def _total(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    counts = Counts()
    for row in rows:
        counts.add(row)
    return counts.report()


def _series(rows: Iterable[dict[str, Any]], scope: Scope, step: int) -> dict[str, list[Any]]:
    buckets = {bucket: Counts() for bucket in scope.buckets(step)}
    for row in rows:
        buckets[row["bucket"]].add(row)
    reports = [counts.report() for counts in buckets.values()]
    return {name: [report[name] for report in reports] for name in reports[0]}
