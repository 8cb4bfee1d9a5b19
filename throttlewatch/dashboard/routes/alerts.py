"""Alerts and silences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch import NotFound
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.incidents.incident import Incident
from throttlewatch.alerts.records import Alert, Listed
from throttlewatch.alerts.relevance import allows, event_fields
from throttlewatch.alerts.report import incident_report
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope, utc_datetime
from throttlewatch.analytics.queries.pages.sharing import shared
from throttlewatch.dashboard.annotations import annotations_between
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import (
    CurrentAlertApi,
    CurrentOverrideApi,
    CurrentStore,
    Limit,
    Page,
    RawBody,
    Responder,
    download,
    json_response,
    page,
    panel,
    render,
)
from throttlewatch.ingest.bodies import decode_body
from throttlewatch.state.people_records import Actor
from throttlewatch.times import SECOND_MS

State = Literal["firing", "resolved"]

router = APIRouter()
page(router, "/alerts", "alerts.html")


class WithAuthor(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    by: str | None = None

    def author(self, actor: Actor) -> Actor:
        """A name of their own needs no other."""
        if self.by is not None and not self.by.strip():
            raise HTTPException(400, "the name is empty")
        return replace(actor, claimed_name=self.by) if self.by and actor.via == "shared token" else actor


class WithNote(WithAuthor, kw_only=True):
    note: str = ""


class SendAgain(WithAuthor, kw_only=True):
    receiver: str = ""


class NewSilence(WithAuthor, kw_only=True):
    matchers: dict[str, str] = {}
    duration: str
    reason: str


def alerts_in(alert_api: AlertApi, scope: Scope) -> Sequence[Listed]:
    """The alerts that fired during the range and bear on its filters: the firing first, then by severity."""

    def read() -> list[Listed]:
        alerts = alert_api.listed(utc_datetime(scope.start), utc_datetime(scope.end))
        relevance = alert_api.relevance(scope.start * SECOND_MS, scope.end * SECOND_MS)
        return sorted(relevance.select(alerts, scope.filters), key=_urgency)

    return scope.once("alerts", lambda: shared((alert_api, scope.start, scope.end, *scope.filters.items()), read))


def _is_past(alert: Listed) -> bool:
    return alert.state == "resolved" or alert.history


def _urgency(alert: Listed) -> tuple[int, ...]:
    return (1, alert.cause == "quota") if _is_past(alert) else (0, -SEVERITIES.index(alert.severity))


def paged(alerts: Sequence[Listed], number: int, limit: int) -> dict[str, Any]:
    return {"count": len(alerts), "page": number, "limit": limit, "rows": alerts[(number - 1) * limit : number * limit]}


def paged_whole(alert_api: AlertApi, alerts: Sequence[Listed], number: int, limit: int) -> dict[str, Any]:
    shown = paged(alerts, number, limit)
    return shown | {"rows": alert_api.whole(shown["rows"])}


def found_alert(alert_api: CurrentAlertApi, id: str) -> Alert:
    if alert := alert_api.get(id):
        return alert
    raise NotFound("there is no alert with this id")


def found_incident(alert_api: CurrentAlertApi, id: str) -> Incident:
    """An alert's id gives the incident that it is in."""
    if incident := alert_api.incident(id) or ((alert := alert_api.get(id)) and alert_api.incident(alert.incident)):
        return incident
    raise NotFound("there is no incident with this id")


FoundAlert = Annotated[Alert, Depends(found_alert)]
FoundIncident = Annotated[Incident, Depends(found_incident)]


@router.get("/alerts/{id}")
def alert_page(request: Request, view: CurrentView, alert_api: CurrentAlertApi, id: str) -> Response:
    if not (alert := alert_api.get(id)) and alert_api.incident(id):  # An override can answer either.
        return RedirectResponse(view.here(f"/incidents/{id}"))
    alert = alert or found_alert(alert_api, id)
    return render(request, "alert.html", view, alert=alert, writable=alert_api.writable)


@panel(router, "alerts")
def listed(
    view: CurrentView,
    alert_api: CurrentAlertApi,
    show: Literal["all", "firing", "past"] = "all",
    rule: str = "",
    incident: str = "",
    number: Page = 1,
    limit: Limit = 50,
) -> dict[str, Any]:
    found = found_incident(alert_api, incident).alerts if incident else alerts_in(alert_api, view.scope)
    alerts = [alert for alert in found if rule in ("", alert.rule)]
    alerts = [alert for alert in alerts if show in ("all", "past" if _is_past(alert) else "firing")]
    return paged_whole(alert_api, alerts, number, limit)


@panel(router, "firing")
def firing(view: CurrentView, alert_api: CurrentAlertApi, limit: Limit = 20) -> dict[str, Any]:
    alerts = sorted(
        alert_api.relevance(0, round(view.now * SECOND_MS)).select(alert_api.firing(), view.scope.filters), key=_urgency
    )
    pending = [each for each in alert_api.pending() if allows(each.labels, event_fields(view.scope.filters))]
    return paged(alerts, 1, limit) | {"pending": pending, "evaluated_at": alert_api.evaluated_at()}


@panel(router, "alert")
def detail(
    alert_api: CurrentAlertApi, alert: FoundAlert, store: CurrentStore, api: CurrentOverrideApi
) -> dict[str, Any]:
    rule, chart = alert_api.rule_of(alert), alert_api.chart(alert)
    return {
        "alert": alert,
        "chart": chart,
        "changes": annotations_between(store, api, chart.times, alert.labels) if chart else [],
        "incident": next(({"id": one.id, "summary": one.summary} for one in alert_api.incidents([alert])), None),
        "condition": rule and rule.condition,
        "send_again": alert_api.sendable_again(alert.id),
        "writable": alert_api.writable,
    }


@panel(router, "silences")
def silences_panel(alert_api: CurrentAlertApi) -> dict[str, Any]:
    return {"silences": alert_api.silences(), "actions": alert_api.actions(10)}


@panel(router, "record")
def record(view: CurrentView, alert_api: CurrentAlertApi, id: str) -> dict[str, Any]:
    """Of one alert or incident."""
    alert = alert_api.get(id)
    silences, entries = alert_api.record_of([alert] if alert else found_incident(alert_api, id).alerts)
    done = [
        {
            "at": one.at,
            "by": one.actor.signature,
            "summary": one.summary,
            "detail": one.detail if one.action.endswith("acknowledge") else one.particulars,
        }
        for one in reversed(entries)
        if one.action != "export"
    ]
    return {"silences": [one for one in silences if one.expires_at.timestamp() > view.now], "done": done}


def asked_scope(view: View) -> Scope:
    """All time, unless a range is given."""
    return view.scope if view.names_a_range else Scope(0, int(view.now) + 2 * DAY_SECONDS, view.scope.filters)


@router.get("/api/alerts")
def all_alerts(view: CurrentView, alert_api: CurrentAlertApi, state: State | None = None, rule: str = "") -> Response:
    alerts = alerts_in(alert_api, asked_scope(view))
    chosen = [alert for alert in alerts if state in (None, alert.state) and rule in ("", alert.rule)]
    return json_response(alert_api.whole(chosen))


@router.get("/api/alerts/{id}")
def one_alert(alert: FoundAlert) -> Response:
    return json_response(alert)


@router.get("/api/incidents/{id}/report.md")
@router.get("/api/alerts/{id}/report.md")
def report(
    _: Responder,
    request: Request,
    view: CurrentView,
    store: CurrentStore,
    alert_api: CurrentAlertApi,
    incident: FoundIncident,
) -> Response:
    request.state.export = {"summary": "exported the incident report", "alert": incident.alerts[0].id}
    text = incident_report(alert_api, store, incident, request.app.state.settings.public_url, utc_datetime(view.now))
    return download(text, f"incident-{incident.started_at:%F}-{incident.id}.md", "text/markdown")


def _after(alert_api: AlertApi, id: str, first: Alert) -> Response:
    return json_response(first if id == first.id else alert_api.incident(id))


@router.post("/api/incidents/{id}/acknowledge")
@router.post("/api/alerts/{id}/acknowledge")
def acknowledge(actor: Responder, alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    asked = decode_body(body, WithNote)
    return _after(alert_api, id, alert_api.acknowledge(id, asked.author(actor), asked.note))


@router.delete("/api/incidents/{id}/acknowledge")
@router.delete("/api/alerts/{id}/acknowledge")
def unacknowledge(actor: Responder, alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    asked = decode_body(body, WithNote)
    return _after(alert_api, id, alert_api.unacknowledge(id, asked.author(actor), asked.note))


@router.post("/api/incidents/{id}/send-again")
@router.post("/api/alerts/{id}/send-again")
def send_again(actor: Responder, alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    asked = decode_body(body, SendAgain)
    return json_response({"queued": alert_api.send_again(id, asked.author(actor), asked.receiver)})


@router.get("/api/silences")
def silences(alert_api: CurrentAlertApi, expired: bool = False) -> Response:
    return json_response(alert_api.silences(expired))


@router.post("/api/silences")
def silence(actor: Responder, alert_api: CurrentAlertApi, body: RawBody) -> Response:
    asked = decode_body(body, NewSilence)
    return json_response(alert_api.silence(asked.matchers, asked.duration, asked.reason, asked.author(actor)), 201)


@router.delete("/api/silences/{id}")
def end_silence(actor: Responder, alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    alert_api.expire_silence(id, decode_body(body, WithAuthor).author(actor))
    return Response(status_code=204)
