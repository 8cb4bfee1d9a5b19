"""Each policy's demand against its limit, and what the limit should be."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.advice.report import advise
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.queries.tuning import TuningQueries
from throttlewatch.dashboard.view import CurrentView, View, between
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentStore, panel, render

router = APIRouter()


@router.get("/tuning")
def frame(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    """An hour says little about a limit, so the page opens on the week up to the latest data."""
    return render(request, "tuning.html", view) if view.names_a_range else to_latest_week("/tuning", view, store)


def to_latest_week(path: str, view: View, store: EventStore) -> Response:
    week = TuningQueries(store)
    is_old = week.has_data and week.end.timestamp() < view.scope.start
    span = between(week.start.timestamp(), week.end.timestamp()) if is_old else {"range": "7d"}
    return RedirectResponse(view.here(path, **span))


@panel(router, "tuning")
def tuning(view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi) -> dict[str, Any]:
    scope = view.scope
    service, policy = scope.filters.get("service"), scope.filters.get("policy")
    start, end = utc_datetime(scope.start), utc_datetime(scope.end)
    report = advise(store, start, end, service=service, policy=policy, alerts=alert_api.alerts)
    return {"policies": report.policies, "findings": report.findings}
