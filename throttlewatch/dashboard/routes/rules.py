"""The rules in force, and backtests of them or of a draft."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException

from throttlewatch.alerts.relevance import Relevance
from throttlewatch.alerts.rules.drafts import line_of, read_draft
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN
from throttlewatch.analytics.queries.pages.scope import utc_datetime
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.dashboard.disconnects import cancels_queries
from throttlewatch.dashboard.routes.alerts import paged
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentStore, Limit, Page, Viewer, page, panel
from throttlewatch.times import SECOND_MS

_FIELDS = ("name", "kind", "description", "condition", "severity", "runbook", "reads_events")
_SCOPE_FIELDS = ("where", "exclude")

router = APIRouter()
page(router, "/rules", "rules.html")


@panel(router, "rules")
def rules(alert_api: CurrentAlertApi) -> dict[str, Any]:
    try:
        in_force = alert_api.rules_in_force()
    except ConfigError as error:
        return {"rows": [], "error": str(error)}
    rows = [
        {field: getattr(rule, field) for field in _FIELDS}
        | {field: getattr(rule, field, None) or None for field in _SCOPE_FIELDS}
        | {"group_by": rule.group_fields or None}
        for rule in in_force.rules
    ]
    return {"rows": rows, "error": in_force.error}


@panel(router, "backtest")
def backtest(
    actor: Viewer,
    view: CurrentView,
    store: CurrentStore,
    alert_api: CurrentAlertApi,
    rule: str = "",
    draft: str = "",
    number: Page = 1,
    limit: Limit = 50,
    _: Annotated[None, Depends(cancels_queries)] = None,
) -> dict[str, Any]:
    """`draft` holds changes to the rules file. It can take many queries, so only the admin may try one."""
    if draft and not actor.may("admin"):
        raise HTTPException(403, "trying a draft of the rules needs the role admin")
    try:
        in_force = alert_api.rules_in_force()
        drafted = read_draft(draft, in_force.file, store) if draft.strip() else None
    except ConfigError as error:
        return {"error": str(error), "line": line_of(error)}
    tested = drafted.rules if drafted else in_force.rules
    raised = alert_api.backtest(utc_datetime(view.scope.start), utc_datetime(view.scope.end), tested)
    relevance = Relevance(store, tested, EVERY_ORIGIN, view.scope.start * SECOND_MS, view.scope.end * SECOND_MS)
    raised = relevance.select(raised[::-1], view.scope.filters)
    counts = {each.name: 0 for each in tested if each.reads_events}
    for alert in raised:
        counts[alert.rule] += 1
    return {
        "by_rule": counts,
        "change": drafted and {"file": in_force.path and str(in_force.path), "yaml": drafted.yaml},
        **paged([alert for alert in raised if rule in ("", alert.rule)], number, limit),
    }
