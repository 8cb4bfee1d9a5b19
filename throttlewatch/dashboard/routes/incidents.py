"""Incidents. What is done to one goes through the routes of alerts, which take either's id."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.dashboard.routes.alerts import FoundIncident, State, alerts_in, asked_scope, paged
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentAlertApi, Limit, Page, json_response, page, panel, render

router = APIRouter()
page(router, "/incidents", "incidents.html")


@router.get("/incidents/{id}")
def incident_page(
    request: Request, view: CurrentView, alert_api: CurrentAlertApi, id: str, incident: FoundIncident
) -> Response:
    if id != incident.id:
        return RedirectResponse(view.here(f"/incidents/{incident.id}"))
    return render(request, "incident.html", view, incident=incident, writable=alert_api.writable)


@panel(router, "incidents")
def listed(view: CurrentView, alert_api: CurrentAlertApi, number: Page = 1, limit: Limit = 25) -> dict[str, Any]:
    """Each stands where its most urgent alert would."""
    alerts = alerts_in(alert_api, view.scope)
    shown = paged(list({(one.incident, one.history): one for one in alerts}.values()), number, limit)
    rows, sizes = alert_api.incidents_in_brief(shown["rows"])
    return shown | {"rows": rows, "sizes": sizes, "evaluated_at": alert_api.evaluated_at()}


@panel(router, "incident")
def detail(alert_api: CurrentAlertApi, incident: FoundIncident) -> dict[str, Any]:
    return {"incident": incident, "send_again": alert_api.sendable_again(incident.id), "writable": alert_api.writable}


@router.get("/api/incidents")
def all_incidents(
    view: CurrentView, alert_api: CurrentAlertApi, state: State | None = None, cause: str = ""
) -> Response:
    found = alert_api.incidents(alerts_in(alert_api, asked_scope(view)))
    return json_response([one for one in found if state in (None, one.state) and cause in ("", one.cause)])


@router.get("/api/incidents/{id}")
def one_incident(incident: FoundIncident) -> Response:
    return json_response(incident)
