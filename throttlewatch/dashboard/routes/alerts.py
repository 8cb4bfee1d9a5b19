"""Alerts, silences and rules."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from throttlewatch.alerts.api import AlertApi, AlertApiError, NotFound
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.kinds import HealthRule
from throttlewatch.alerts.rules.loading import rules_from
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, TRAFFIC_FILTERS, Scope, utc_datetime
from throttlewatch.config.yaml_file import ConfigError, parse_yaml
from throttlewatch.dashboard.leaving import cancels_queries
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import (
    ADMIN_ONLY,
    CurrentAlertApi,
    Limit,
    json_response,
    page,
    panel,
    read_body,
    render,
)
from throttlewatch.overrides.deny_list import network_of

State = Literal["firing", "resolved"]
Page = Annotated[int, Query(ge=1, le=10**6, alias="page")]
_LONGEST_BODY_BYTES = 64 * 1024

router = APIRouter()
page(router, "/alerts", "alerts.html")
page(router, "/rules", "rules.html")


class WithAuthor(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    by: str = "admin"


class NewSilence(WithAuthor, kw_only=True):
    matchers: dict[str, str] = {}
    duration: str
    reason: str


Body = TypeVar("Body", bound=WithAuthor)


def alerts_in(alert_api: AlertApi, scope: Scope) -> list[Alert]:
    """The alerts that fired during the range and bear on its filters: those still firing first, then the gravest."""
    alerts = alert_api.alerts(utc_datetime(scope.start), utc_datetime(scope.end))
    return sorted((alert for alert in alerts if _bears_on(alert, scope)), key=_urgency)


def _is_past(alert: Alert) -> bool:
    return alert.state == "resolved" or alert.history


def _urgency(alert: Alert) -> tuple[int, ...]:
    return (1,) if _is_past(alert) else (0, -SEVERITIES.index(alert.severity))


def _bears_on(alert: Alert, scope: Scope) -> bool:
    """An alert about a caller must name it. One that says nothing of services, say, bears on each of them."""
    for name, wanted in scope.filters.items():
        field = "ip" if name == "network" else name
        named = [alert.labels[field]] if field in alert.labels else [value for value, _ in alert.top.get(field, [])]
        if field == "ip" and "client" in alert.labels:
            named.append(alert.labels["client"])
        if name in TRAFFIC_FILTERS and alert.labels.get(name, wanted) != wanted:
            return False
        if name in ("client", "ip", "target") and wanted not in named:
            return False
        if name == "network" and wanted not in map(network_of, named):
            return False
    return True


def _paged(alerts: list[Alert], number: int, limit: int) -> dict[str, Any]:
    return {"count": len(alerts), "page": number, "limit": limit, "rows": alerts[(number - 1) * limit : number * limit]}


def _found(alert_api: CurrentAlertApi, id: str) -> Alert:
    if alert := alert_api.get(id):
        return alert
    raise NotFound("there is no alert with this id")


FoundAlert = Annotated[Alert, Depends(_found)]


async def _raw_body(request: Request) -> bytes:
    return await read_body(request, _LONGEST_BODY_BYTES)


RawBody = Annotated[bytes, Depends(_raw_body)]


def _decode(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise AlertApiError(f"the body: {error}") from None


@router.get("/alerts/{id}")
def alert_page(request: Request, view: CurrentView, alert_api: CurrentAlertApi, alert: FoundAlert) -> Response:
    return render(request, "alert.html", view, alert=alert, writable=alert_api.writable)


@panel(router, "alerts")
def listed(
    view: CurrentView,
    alert_api: CurrentAlertApi,
    show: Literal["all", "firing", "past"] = "all",
    rule: str = "",
    number: Page = 1,
    limit: Limit = 50,
) -> dict[str, Any]:
    alerts = [alert for alert in alerts_in(alert_api, view.scope) if rule in ("", alert.rule)]
    return _paged(
        [alert for alert in alerts if show in ("all", "past" if _is_past(alert) else "firing")], number, limit
    )


@panel(router, "firing")
def firing(view: CurrentView, alert_api: CurrentAlertApi, limit: Limit = 20) -> dict[str, Any]:
    alerts = sorted((alert for alert in alert_api.firing() if _bears_on(alert, view.scope)), key=_urgency)
    return _paged(alerts, 1, limit) | {"pending": alert_api.pending(), "evaluated_at": alert_api.evaluated_at()}


@panel(router, "alert")
def detail(alert_api: CurrentAlertApi, alert: FoundAlert) -> dict[str, Any]:
    return {"alert": alert, "chart": alert_api.chart(alert), "writable": alert_api.writable}


@panel(router, "silences")
def silences_panel(alert_api: CurrentAlertApi) -> dict[str, Any]:
    return {"silences": alert_api.silences(), "actions": alert_api.actions(10)}


@panel(router, "rules")
def rules(alert_api: CurrentAlertApi) -> dict[str, Any]:
    fields = ("name", "kind", "description", "condition", "severity", "runbook")
    return {"rows": [{field: getattr(rule, field) for field in fields} for rule in alert_api.rules()]}


@panel(router, "backtest")
def backtest(
    request: Request,
    view: CurrentView,
    alert_api: CurrentAlertApi,
    rule: str = "",
    draft: str = "",
    number: Page = 1,
    limit: Limit = 50,
    _: Annotated[None, Depends(cancels_queries)] = None,
) -> dict[str, Any]:
    """`draft` is the text of a rules file. It can take many queries, so only the admin may try one."""
    if draft and request.state.role != "admin":
        raise HTTPException(403, "trying a draft of the rules needs the admin token")
    try:
        tested = rules_from(parse_yaml(draft.encode(), "the draft")) if draft else alert_api.rules()
    except ConfigError as error:
        return {"error": str(error)}
    raised = alert_api.backtest(utc_datetime(view.scope.start), utc_datetime(view.scope.end), tested)
    raised = [alert for alert in reversed(raised) if _bears_on(alert, view.scope)]
    counts = {each.name: 0 for each in tested if not isinstance(each, HealthRule)}
    for alert in raised:
        counts[alert.rule] += 1
    return {"by_rule": counts, **_paged([alert for alert in raised if rule in ("", alert.rule)], number, limit)}


@router.get("/api/alerts")
def all_alerts(view: CurrentView, alert_api: CurrentAlertApi, state: State | None = None, rule: str = "") -> Response:
    scope = view.scope if view.names_a_range else Scope(0, int(view.now) + 2 * DAY_SECONDS, view.scope.filters)
    alerts = alerts_in(alert_api, scope)
    return json_response([alert for alert in alerts if state in (None, alert.state) and rule in ("", alert.rule)])


@router.get("/api/alerts/{id}")
def one_alert(alert: FoundAlert) -> Response:
    return json_response(alert)


@router.post("/api/alerts/{id}/acknowledge", dependencies=ADMIN_ONLY)
def acknowledge(alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    return json_response(alert_api.acknowledge(id, _decode(body, WithAuthor).by))


@router.get("/api/silences")
def silences(alert_api: CurrentAlertApi, expired: bool = False) -> Response:
    return json_response(alert_api.silences(expired))


@router.post("/api/silences", dependencies=ADMIN_ONLY)
def silence(alert_api: CurrentAlertApi, body: RawBody) -> Response:
    asked = _decode(body, NewSilence)
    return json_response(alert_api.silence(asked.matchers, asked.duration, asked.reason, asked.by), 201)


@router.delete("/api/silences/{id}", dependencies=ADMIN_ONLY)
def end_silence(alert_api: CurrentAlertApi, id: str, body: RawBody) -> Response:
    alert_api.expire_silence(id, _decode(body, WithAuthor).by)
    return Response(status_code=204)
