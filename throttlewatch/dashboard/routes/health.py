"""The state of the pipeline itself. Faults and sources are shown as they are now, whatever the range and filters."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from throttlewatch.alerts.evaluation.progress import Progress, load_progress
from throttlewatch.alerts.faults import present_faults
from throttlewatch.analytics.queries.pages import coverage
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.dashboard.annotations import read_annotations
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentOverrideApi, CurrentStore, panel, render
from throttlewatch.health.checks import blinding
from throttlewatch.health.readiness import Readiness
from throttlewatch.health.source_listing import losses, present_sources
from throttlewatch.health.sources import FORGOTTEN_AFTER_MS
from throttlewatch.health.status import ProcessReport
from throttlewatch.state import StateUnavailable
from throttlewatch.times import SECOND_MS, to_time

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
    found = present_faults(alert_api, readiness.known_faults(), round(view.now * SECOND_MS))
    return {"rows": [one for one in found if not one.is_over], "resolving": [one for one in found if one.is_over]}


@panel(router, "pipeline")
def pipeline(
    view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi, readiness: CurrentReadiness
) -> dict[str, Any]:
    since, progress = min(view.scope.start, view.now - FORGOTTEN_AFTER_MS / SECOND_MS), Progress()
    with suppress(StateUnavailable), alert_api.state.reading() as db:  # It is among the faults.
        progress = load_progress(db)
    stalled_ms = min((fault.since_ms for fault in blinding(readiness.known_faults())), default=None)
    sources = present_sources(store, view.now, since=since, stalled_since_ms=stalled_ms, known=progress.sources)
    in_range = read_health(store, utc_datetime(view.scope.start), utc_datetime(view.scope.end))
    gaps, status = read_health(store, utc_datetime(since)).gaps, readiness.monitor.status()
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
        "evaluated_at": to_time(progress.evaluated_at_ms) if progress.evaluated_at_ms else None,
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
def lag(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> dict[str, Any]:
    return coverage.lag(store, view.scope.only()) | {"changes": read_annotations(store, api, view.scope.only())}


@panel(router, "dead-letters")
def dead_letters(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    return coverage.dead_letters(store, view.scope, 20)


@panel(router, "storage")
def storage(store: CurrentStore) -> dict[str, Any]:
    return {"rows": coverage.storage(store)}
