"""The overview, and the panels that every page shares."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from fastapi import APIRouter, Response

from throttlewatch.alerts.records import Listed
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.changes import read_changes
from throttlewatch.analytics.queries.pages import coverage, ranking, traffic
from throttlewatch.analytics.queries.pages.scope import TRAFFIC_FILTERS, Scope, utc_datetime
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.dashboard.annotations import read_annotations
from throttlewatch.dashboard.routes.alerts import alerts_in
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import (
    CurrentAlertApi,
    CurrentOverrideApi,
    CurrentStore,
    Limit,
    json_response,
    latest_range,
    page,
    panel,
)
from throttlewatch.state import StateUnavailable
from throttlewatch.times import SECOND_MS

NOTICEABLE_LAG_SECONDS = 30
NOTICEABLE_SHARE_MISSING = 0.1
"""If the stored data begins later than this into the period before, a comparison would show growth that never was."""

router = APIRouter()
page(router, "/", "overview.html")


@panel(router, "summary")
def summary(view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi) -> dict[str, Any]:
    previous, stored = view.scope.previous, coverage.extent(store, view.scope.only())
    periods = {"current": view.scope, "previous": previous}
    counts = dict.fromkeys(periods, dict.fromkeys(_alert_counts([])))
    with suppress(StateUnavailable):  # The events can still be read.
        counts = {name: _alert_counts(alerts_in(alert_api, scope)) for name, scope in periods.items()}
    missing = (stored[0] - previous.start) / (previous.end - previous.start) if stored else 0
    totals = {name: _totals(store, scope, stored) | counts[name] for name, scope in periods.items()}
    return {**totals, "previous_is_partial": missing > NOTICEABLE_SHARE_MISSING}


def _totals(store: EventStore, scope: Scope, stored: tuple[int, int] | None) -> dict[str, Any]:
    has_rows = stored and stored[0] < scope.end and stored[1] >= scope.start
    totals = traffic.totals(store, scope) if has_rows else traffic.Counts().report()
    return totals | {"clients": ranking.throttled_clients(store, scope) if totals["rejections"] else 0}


def _alert_counts(alerts: Sequence[Listed]) -> dict[str, int | None]:
    return {
        "alerts": len(alerts),
        "alerts_still_firing": sum(alert.state == "firing" and not alert.history for alert in alerts),
        "alerts_in_history": sum(alert.history for alert in alerts),
    }


@panel(router, "timeline")
def timeline(
    view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi, api: CurrentOverrideApi
) -> dict[str, Any]:
    series = traffic.timeline(store, view.scope) | {"changes": read_annotations(store, api, view.scope)}
    try:
        found, by_rule = alerts_in(alert_api, view.scope), defaultdict(list)
    except StateUnavailable:
        return series | {"spans": None, "rate_spans": None}
    for alert in found:
        by_rule[alert.rule].append(alert)
    rate_rules = {rule.name for rule in alert_api.rules() if rule.watches_refusal_rate} if by_rule else ()
    return series | {
        "spans": {rule: _spans(alerts, view.scope, view.now) for rule, alerts in by_rule.items()},
        "rate_spans": _spans((alert for rule in rate_rules for alert in by_rule.get(rule, [])), view.scope, view.now),
    }


def _spans(alerts: Iterable[Listed], scope: Scope, now: float) -> list[list[float]]:
    """The stretches of the range during which any of the alerts fired."""
    spans: list[list[float]] = []
    for alert in sorted(alerts, key=attrgetter("fired_at_ms")):
        start, end = alert.fired_at_ms, alert.resolved_at_ms or max(now * SECOND_MS, alert.fired_at_ms)
        if not spans or start > spans[-1][1]:
            spans.append([start, end])
        elif end > spans[-1][1]:
            spans[-1][1] = end
    return [[min(max(time / SECOND_MS, scope.start), scope.end) for time in span] for span in spans]


@panel(router, "breakdown")
def breakdown(
    view: CurrentView,
    store: CurrentStore,
    by: traffic.Part = "endpoint",
    limit: Limit = 10,
) -> dict[str, Any]:
    return traffic.breakdown(store, view.scope, by, limit)


@panel(router, "waits")
def waits(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> dict[str, Any]:
    return traffic.waits(store, view.scope) | {"changes": read_annotations(store, api, view.scope)}


@router.get("/api/changes")
def changes(view: CurrentView, store: CurrentStore) -> Response:
    start, end = utc_datetime(view.scope.start), utc_datetime(view.scope.end)
    return json_response([each._asdict() for each in read_changes(store, start, end, view.query.get("service", ""))])


@panel(router, "time")
def time_range() -> dict[str, Any]:
    """The range is all that it shows. It is a panel so that it moves with the numbers."""
    return {}


@panel(router, "choices")
def choices(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return traffic.choices(store, view.scope)


@panel(router, "notices")
def notices(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    """Whatever a reader should know before trusting the range's numbers."""
    scope = view.scope.only(*TRAFFIC_FILTERS)
    origins = coverage.origins(store, scope)
    matched = origins if scope == view.scope else coverage.has_rows(store, view.scope)
    span = None if matched else coverage.extent(store, view.scope)
    totals = traffic.totals(store, scope) if origins else traffic.Counts().report()
    pipeline = read_health(store, utc_datetime(scope.start), utc_datetime(scope.end))
    behind = pipeline.lag.seconds if pipeline.lag and scope.end > view.now - pipeline.lag.seconds else 0
    return {
        "store_is_empty": not origins and not span and not coverage.extent(store, scope.only()),
        "range_is_empty": not matched,
        "latest": latest_range(span) if span else None,
        "origins": sorted(origins),
        "has_traces": bool(origins) and coverage.has_traces(store, scope),
        "requests_unknown": totals["requests_partial"] or (bool(origins) and totals["requests"] is None),
        "counted_without_event": max(totals["counted"] - totals["rejections"], 0),
        **coverage.source_trouble(store, scope, view.now),
        "dead_letters": coverage.dead_letters(store, scope, 0)["count"],
        "lost_records": sum(gap.count for gap in pipeline.gaps),
        "lag_seconds": behind if behind > NOTICEABLE_LAG_SECONDS else 0,
    }
