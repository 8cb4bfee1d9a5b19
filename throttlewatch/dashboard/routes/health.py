"""The state of the pipeline itself."""

from typing import Any

from fastapi import APIRouter, Request, Response

from throttlewatch.analytics.queries.pages import coverage
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentStore, panel, render

router = APIRouter()


@router.get("/health")
def frame(request: Request, view: CurrentView) -> Response:
    return render(request, "health.html", view)


@panel(router, "pipeline")
def pipeline(view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi) -> dict[str, Any]:
    found = read_health(store, utc_datetime(view.scope.start), utc_datetime(view.scope.end))
    return {
        "sources": coverage.sources(store, view.scope, view.now),
        "kafka_lag": found.lag,
        "gaps": found.gaps,
        "repairs": found.repairs,
        "duplicates": found.duplicates,
        "evaluated_at": alert_api.evaluated_at(),
    }


@panel(router, "lag")
def lag(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return coverage.lag(store, view.scope)


@panel(router, "dead-letters")
def dead_letters(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return coverage.dead_letters(store, view.scope, 20)


@panel(router, "storage")
def storage(store: CurrentStore) -> dict[str, Any]:
    return {"rows": coverage.storage(store)}
