"""One page for any caller: a paying customer, an attacker, an address or a network."""

from dataclasses import replace
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.advice.customer import Customer
from throttlewatch.analytics.queries.name_forms import other_forms
from throttlewatch.analytics.queries.pages import offenders, search
from throttlewatch.analytics.queries.pages.locations import top_locations
from throttlewatch.analytics.queries.pages.scope import CALLER_FILTERS, Scope
from throttlewatch.dashboard.annotations import read_annotations
from throttlewatch.dashboard.routes.alerts import alerts_in, paged_whole
from throttlewatch.dashboard.routes.overrides import override_rows
from throttlewatch.dashboard.routes.overview import timeline
from throttlewatch.dashboard.routes.tuning import to_latest_week
from throttlewatch.dashboard.view import DEFAULT_RANGE, CurrentView, View, caller_filter
from throttlewatch.dashboard.web import CurrentAlertApi, CurrentOverrideApi, CurrentStore, Limit, panel, render
from throttlewatch.events import clip
from throttlewatch.overrides.assessment import SEVERAL, Subject, assess
from throttlewatch.state import StateUnavailable
from throttlewatch.times import SECOND_MS

_MOST_SHOWN = 10

router = APIRouter()


def _field(view: View) -> str | None:
    return next((field for field in (*CALLER_FILTERS, "client") if field in view.scope.filters), None)


@router.get("/caller")
def frame(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    if "client" in view.query and "name" not in view.query:
        return RedirectResponse(view.here("/caller", client=None, name=view.query["client"]))
    if not (field := _field(view)):
        return RedirectResponse(view.link("/customers"))
    if not view.names_a_range:
        return to_latest_week("/caller", view, store)
    return render(request, "caller.html", view, field=field)


@router.get("/offender")
def offender(view: CurrentView) -> Response:
    span = {} if view.names_a_range else {"range": DEFAULT_RANGE}
    return RedirectResponse(view.here("/caller", **span) if _field(view) else view.link("/offenders"))


@router.get("/customer")
def customer(view: CurrentView) -> Response:
    named = caller_filter(view.query["client"]) if "client" in view.query else {}
    return RedirectResponse(view.here("/caller", client=None, **named))


def _customer(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> Customer:
    if not (field := _field(view)):
        raise HTTPException(400, "`client` must name a customer")
    named = caller_filter(clip(view.scope.filters[field])) if field == "client" else {}
    return Customer(store, api, replace(view.scope, filters={**view.scope.filters, **named}))


CurrentCustomer = Annotated[Customer, Depends(_customer)]


@panel(router, "customer-overrides")
def overrides(customer: CurrentCustomer, api: CurrentOverrideApi) -> dict[str, Any]:
    found = [each for each in customer.overrides if each.expires_at > api.now()]
    return {"count": len(found), "limit": _MOST_SHOWN, "rows": override_rows(api, found[:_MOST_SHOWN])}


@panel(router, "customer-refusals")
def refusals(customer: CurrentCustomer, view: CurrentView) -> dict[str, Any]:
    return {"rows": customer.refusals(view.zone)}


@panel(router, "customer-keys")
def api_keys(customer: CurrentCustomer) -> dict[str, Any]:
    return {"rows": customer.api_keys}


@panel(router, "customer-limits")
def limits(
    customer: CurrentCustomer, view: CurrentView, store: CurrentStore, api: CurrentOverrideApi
) -> dict[str, Any]:
    found = customer.limits()
    starts = [row["demand"]["times"][0] for row in found["rows"] if row["quotas"]]
    scope = replace(view.scope, start=min([view.scope.start, *starts]))
    has_chart = any(row["demand"] for row in found["rows"])
    return found | {"changes": read_annotations(store, api, scope, customer.overrides) if has_chart else []}


@panel(router, "caller")
def standing(
    customer: CurrentCustomer, view: CurrentView, store: CurrentStore, api: CurrentOverrideApi
) -> dict[str, Any]:
    """The four above, which ask many of the same questions."""
    return {
        "limits": limits(customer, view, store, api),
        "refusals": refusals(customer, view),
        "overrides": overrides(customer, api),
        "keys": api_keys(customer),
    }


@panel(router, "profile")
def profile(view: CurrentView, store: CurrentStore) -> dict[str, Any]:
    found = offenders.profile(store, view.scope) | {"other_forms": other_forms(store, view.scope)}
    if not (field := _field(view)):
        return found | {"waits": 0, "early": 0, "verdict": "unknown", "assessment": None}
    subject = Subject("client", view.scope.filters[field], view.scope.start * SECOND_MS, view.scope.end * SECOND_MS)
    one = assess(store, [subject], hindsight_ms=round(view.now * SECOND_MS))[subject]
    retrying = {True: "hammers", False: "honours", None: "mixed" if one.pace.waits >= SEVERAL else "unknown"}
    return found | {
        "waits": one.pace.waits,
        "early": one.pace.early,
        "verdict": retrying[one.pace.ignores_retry_after],
        "assessment": {"verdict": one.verdict, "title": one.title, "reason": one.reason, "name": one.name},
    }


@panel(router, "facet")
def facet(view: CurrentView, store: CurrentStore, by: offenders.Facet, limit: Limit = 8) -> dict[str, Any]:
    return offenders.facets(store, view.scope, [by], limit)[by]


@panel(router, "activity")
def activity(
    view: CurrentView, store: CurrentStore, alert_api: CurrentAlertApi, api: CurrentOverrideApi
) -> dict[str, Any]:
    """What the filters' events hold. With no rejection, the panels about rejections are null."""
    scope = view.scope
    facets = offenders.facets(store, scope, get_args(offenders.Facet), 8)
    was_refused = facets["policy"]["count"]
    # A name may be an account's too, on which anyone can fail.
    or_account = {"exact" if field == "name" else field: value for field, value in scope.filters.items()}
    attempts = search.attempts(store, Scope(scope.start, scope.end, or_account), _MOST_SHOWN)
    try:
        alerts = paged_whole(alert_api, alerts_in(alert_api, scope), 1, 3)
    except StateUnavailable:  # The events can still be read.
        alerts = None
    return {
        "facets": facets,
        "attempts": attempts,
        "alerts": alerts,
        "timeline": timeline(view, store, alert_api, api) if was_refused else None,
        "events": search.page(store, scope, _MOST_SHOWN) if was_refused else None,
        "locations": top_locations(store, scope, 8) if was_refused or attempts["rows"] else None,
    }
