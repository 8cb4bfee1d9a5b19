"""The state of the pipeline itself. Faults and sources are shown as they are now, whatever the range and filters."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from throttlewatch.alerts.faults import present_faults
from throttlewatch.analytics.queries.pages import coverage
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentStore, panel, render
from throttlewatch.health.readiness import Readiness
from throttlewatch.health.sources import REMEMBERED_SECONDS, losses, present_sources
from throttlewatch.health.status import ProcessReport
from throttlewatch.state import StateUnavailable
from throttlewatch.times import SECOND_MS

router = APIRouter()
_GONE_SHOWN_SECONDS = 3600


async def _readiness(request: Request) -> Any:
    return request.app.state.readiness


CurrentReadiness = Annotated[Readiness, Depends(_readiness)]


@router.get("/health")
def frame(request: Request, view: CurrentView) -> Response:
    return render(request, "health.html", view)


@panel(router, "faults")
def faults(view: CurrentView, alert_api: CurrentAlertApi, readiness: CurrentReadiness) -> dict[str, Any]:
    own = [(fault, round(since * SECOND_MS)) for fault, since in readiness.known_faults()]
    return {"rows": present_faults(alert_api, own, round(view.now * SECOND_MS))}


@panel(router, "pipeline")
def pipeline(
    view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi, readiness: CurrentReadiness
) -> dict[str, Any]:
    since = min(view.scope.start, view.now - REMEMBERED_SECONDS)
    stalled_since = min((since for fault, since in readiness.known_faults() if fault.is_blinding), default=None)
    sources = present_sources(store, view.now, since=since, stalled_since=stalled_since)
    in_range = read_health(store, utc_datetime(view.scope.start), utc_datetime(view.scope.end))
    gaps = read_health(store, utc_datetime(since)).gaps
    status, evaluated_at = readiness.monitor.status(), None
    with suppress(StateUnavailable):  # It is among the faults.
        evaluated_at = alert_api.evaluated_at()
    return {
        "sources": sources,
        "losses": losses(sources, gaps),
        "losses_since": utc_datetime(since),
        "processes": [
            _process(each) for each in status.processes if not each.stopped and each.age_seconds < _GONE_SHOWN_SECONDS
        ],
        "probe_ages_seconds": status.intake_ages_seconds,
        "kafka_lag": in_range.lag,
        "gaps": gaps,
        "repairs": in_range.repairs,
        "duplicates": in_range.duplicates,
        "evaluated_at": evaluated_at,
    }


def _process(report: ProcessReport) -> dict[str, Any]:
    return {
        "name": report.name,
        "parts": report.parts,
        "state": "gone" if not report.is_running else "failing" if report.failing else "running",
        "age_seconds": report.age_seconds,
        "free_bytes": {disk.use: disk.free_bytes for disk in report.disks},
    }


@panel(router, "lag")
def lag(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return coverage.lag(store, view.scope.only())


@panel(router, "dead-letters")
def dead_letters(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return coverage.dead_letters(store, view.scope, 20)


@panel(router, "storage")
def storage(store: CurrentStore) -> dict[str, Any]:
    return {"rows": coverage.storage(store)}
