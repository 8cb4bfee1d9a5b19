"""The form for overrides, filled in from its link."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.fields import EVENT_FIELDS
from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.analytics.queries.alerting.selection import EVERY_ORIGIN, LABEL_PREFIX, Selection
from throttlewatch.analytics.queries.callers import of_caller
from throttlewatch.dashboard.routes.alerts import found_alert, found_incident
from throttlewatch.dashboard.view import CurrentView, View
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentOverrideApi, CurrentStore, Responder, render
from throttlewatch.events import ALL_POLICIES
from throttlewatch.events.overrides import OverrideAction
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.links import listed
from throttlewatch.overrides.requests import MOST_AT_ONCE
from throttlewatch.overrides.suggestions import FilledForm, Occasion, Suggestion, named_callers, suggest
from throttlewatch.times import HOUR_MS, SECOND_MS, to_milliseconds

_MOST_ALERTS = 50

router = APIRouter()


@router.get("/overrides/new")
def form(
    _: Responder,
    request: Request,
    view: CurrentView,
    store: CurrentStore,
    api: CurrentOverrideApi,
    alert_api: CurrentAlertApi,
    action: OverrideAction = "block",
) -> Response:
    """With the callers that `form_link` lists, or else those of its alerts, or the one that the filters name."""
    alerts = [found_alert(alert_api, each) for each in listed(view.query, "alert")[:_MOST_ALERTS]]
    if "incident" in view.query:
        alerts = found_incident(alert_api, view.query["incident"]).telling_alerts
    given = [
        Suggestion(field, name) for field in ("ip", "client", "target") for name in listed(view.query, f"{field}s")
    ]
    filled, now_ms = FilledForm(action, given), round(view.now * SECOND_MS)
    occasion = occasion_of(alert_api, alerts, now_ms) if alerts else _of_page(view, action)
    if occasion and not given:
        filled = FilledForm(action, named_callers(occasion))
        with suppress(StoreError):  # An override must still be possible.
            filled = suggest(store, action, occasion, api.allowlist(), now_ms)
    asked = {name: view.query.get(name, "") for name in ("duration", "reason", "service", "policy")}
    if not given:  # These two only say what the last page was showing.
        asked |= {"service": filled.service, "policy": filled.policy}
    filled = FilledForm(action, filled.suggestions, limit=view.query.get("new_limit", ""), **asked)
    return render_form(request, view, api, filled, alerts[0] if alerts else None)


def render_form(request: Request, view: View, api: OverrideApi, filled: FilledForm, alert: Alert | None) -> Response:
    """The overrides will answer `alert`."""
    versions = api.doubts().versions
    return render(
        request,
        "new_override.html",
        view,
        form=replace(filled, suggestions=filled.suggestions[:MOST_AT_ONCE]),
        left_off=sum(one.ticked for one in filled.suggestions[MOST_AT_ONCE:]),
        alert=alert,
        services=sorted(
            {each.service for each in api.followers()} | {each.service for each in versions} | {filled.service} - {""}
        ),
        policies={name: policy for each in versions for name, policy in each.policies.by_name.items()},
    )


def occasion_of(alert_api: AlertApi, alerts: list[Alert], now_ms: int) -> Occasion:
    """What their rules counted, from the window that raised the first until the last was over."""
    origins = [each for each in EVERY_ORIGIN if (each != "live") == alerts[0].history]
    rows, starts, alike = [], [], defaultdict(list)
    for alert in alerts:
        alike[alert.rule, *alert.labels].append(alert)
    for own in alike.values():
        rule = alert_api.rule_of(alert := min(own, key=lambda one: one.fired_at))
        labels = {
            name: list({one.labels[name] for one in own})
            for name, value in alert.labels.items()
            if (name in EVENT_FIELDS or name.startswith(LABEL_PREFIX)) and (name, value) != ("policy", ALL_POLICIES)
        }
        selection = rule.selection(origins) if rule else Selection(origins, True, [])
        where = {name: values for name, values in selection.where.items() if ALL_POLICIES not in values}
        rows.append(replace(selection, where=where | labels))
        starts.append(to_milliseconds(alert.fired_at) - max(rule.reach + rule.lead if rule else 0, HOUR_MS))
    end_ms = max(to_milliseconds(one.resolved_at) if one.resolved_at else now_ms + 1 for one in alerts)
    is_doubtful = 2 * sum(bool(one.finding and one.finding.is_doubtful) for one in alerts) > len(alerts)
    return Occasion(rows, min(starts), end_ms, [one.labels for one in alerts], is_alert=True, is_doubtful=is_doubtful)


def _of_page(view: View, action: OverrideAction) -> Occasion | None:
    filters = view.scope.filters
    if not (
        named := {name: filters[name] for name in ("client", "user", "ip", "network", "target") if name in filters}
    ):
        return None
    where = {name: [filters[name]] for name in ("service", "policy") if name in filters and action != "reset"}
    conditions = [of_caller(field, name, as_account=action == "reset") for field, name in named.items()]
    rows = Selection(EVERY_ORIGIN, True, [], where, conditions=conditions)
    return Occasion([rows], view.scope.start * SECOND_MS, view.scope.end * SECOND_MS, [named])
