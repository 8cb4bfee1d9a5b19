"""Any customer, refused or not: the search for one, and their page."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.advice.explaining import changed_rate, explain, limit_override
from throttlewatch.advice.recommend import unit_of
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.customers import MOST_LISTED, CustomerQueries, find
from throttlewatch.analytics.queries.demand.reports import PolicyReports, ReportedPolicy, reported_policies
from throttlewatch.analytics.queries.pages.scope import MINUTE_SECONDS, Scope, utc_datetime
from throttlewatch.dashboard.routes.tuning import to_latest_week
from throttlewatch.dashboard.view import CurrentView
from throttlewatch.dashboard.web import CurrentOverrideApi, CurrentStore, panel, render
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.state.override_records import Override
from throttlewatch.text import fold

_MOST_BUCKETS = 180
_MOST_OVERRIDES = 1000

router = APIRouter()


async def _name(view: CurrentView) -> str:
    if "client" not in view.query:
        raise HTTPException(400, "`client` must name a customer")
    return view.query["client"]


Name = Annotated[str, Depends(_name)]


@router.get("/customers")
def search(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    return render(request, "customers.html", view) if view.names_a_range else to_latest_week("/customers", view, store)


@router.get("/customer")
def customer(request: Request, view: CurrentView, store: CurrentStore) -> Response:
    if "client" not in view.query:
        return RedirectResponse(view.link("/customers"))
    return render(request, "customer.html", view) if view.names_a_range else to_latest_week("/customer", view, store)


@panel(router, "customers")
def matches(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi) -> dict[str, Any]:
    text = view.scope.filters.get("q", "")
    names = set()
    if text:
        subjects = (
            name
            for override in api.listed(past=None, limit=_MOST_OVERRIDES, text=text)[0]
            for name in override.subject.values()
        )
        names = find(store, view.scope, text) | {name for name in subjects if fold(text) in fold(name)}
    nearest = sorted(names, key=lambda name: (name != text, len(name), name))
    return {"text": text, "names": nearest[:MOST_LISTED], "has_more": len(nearest) > MOST_LISTED}


@panel(router, "customer-refusals")
def refusals(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, name: Name) -> dict[str, Any]:
    policies, overrides = _reported(store, view.scope), _overrides(api, name)
    rows = [
        vars(found) | {"sentence": explain(found, policies.get((found.service, found.policy)), overrides, view.zone)}
        for found in CustomerQueries(store, view.scope, name).refusals()
    ]
    return {"rows": rows}


@panel(router, "customer-keys")
def api_keys(view: CurrentView, store: CurrentStore, name: Name) -> dict[str, Any]:
    return {"rows": CustomerQueries(store, view.scope, name).api_keys()}


@panel(router, "customer-limits")
def limits(view: CurrentView, store: CurrentStore, api: CurrentOverrideApi, name: Name) -> dict[str, Any]:
    """Every policy, as running limiters have it or else as last reported, with the customer's demand where seen."""
    scope, overrides = view.scope, _overrides(api, name)
    reported = _reported(store, scope)
    rows: dict[tuple[str, str], dict[str, Any]] = {
        names: {"limit": str(Rate(terms.limit, terms.period)), "key_kind": terms.key_kind}
        | {"mode": "enforce" if terms.enforced else "log_only"}
        for names, terms in reported.items()
    }
    for follower in api.followers():
        for policy, now in follower.policies.items():
            if _is_shown(scope, follower.service, policy):
                rows[follower.service, policy] = {"limit": now.limit, "key_kind": now.key_kind, "mode": now.mode}

    queries, step = CustomerQueries(store, scope, name), max(scope.step(_MOST_BUCKETS), MINUTE_SECONDS)
    keys = [*queries.keys(), *(key["fingerprint"] for key in queries.api_keys())]
    listings = defaultdict(list)
    for listing in queries.listings(keys, step):
        listings[listing["service"], listing["policy"]].append(listing)
    for (service, policy), row in rows.items():
        override, listed = limit_override(overrides, service, policy, api.now()), listings[service, policy]
        row.update(service=service, policy=policy, their_limit=override and override.limit, demand=None)
        row["sampled_minutes"] = sum(listing["sampled_minutes"] for listing in listed)
        row["unlisted_at_most"] = max((listing["at_most"] for listing in listed), default=0)
        if any(listing["lists"] for listing in listed) and (terms := reported.get((service, policy))):
            reports = PolicyReports(store, terms, utc_datetime(scope.start), utc_datetime(scope.end))
            its_step = -(-terms.span_seconds // step) * step if not terms.is_monthly else step
            row["demand"] = _demand(scope, its_step, terms, queries.peaks(reports, keys, its_step), listed, overrides)
    return {"rows": sorted(rows.values(), key=lambda row: (not row["demand"], row["service"], row["policy"]))}


def _demand(
    scope: Scope,
    step: int,
    terms: ReportedPolicy,
    peaks: list[dict[str, Any]],
    listings: list[dict[str, Any]],
    overrides: Sequence[Override],
) -> dict[str, Any]:
    times, peak_at = list(scope.buckets(step)), {row["bucket"]: row["peak"] for row in peaks}
    hidden: dict[int, int] = {}
    for listing in listings:
        time = listing["bucket"] // step * step
        hidden[time] = max(hidden.get(time, 0), listing["at_most"])
    return {
        "unit": unit_of(terms),
        "requests": sum(row["asked"] for row in peaks),
        "peak": max(peak_at.values(), default=0),
        "step": step,
        "times": times,
        "peaks": list(map(peak_at.get, times)),
        "unlisted_at_most": [hidden.get(time) or None for time in times],
        "limits": [_allowance(terms, overrides, time + step - 1) for time in times],
    }


def _allowance(terms: ReportedPolicy, overrides: Sequence[Override], second: int) -> int:
    """In the terms of the policy's own period, in which peaks are measured. A burst grows with the limit."""
    if override := limit_override(overrides, terms.service, terms.policy, utc_datetime(second)):
        rate = changed_rate(override, terms)
        amount = round(rate.amount * terms.period / rate.period) if rate.period else rate.amount
        terms = replace(terms, limit=amount, burst=-(-terms.burst * rate.amount // max(terms.limit, 1)))
    return terms.allowance


def _reported(store: EventStore, scope: Scope) -> dict[tuple[str, str], ReportedPolicy]:
    found = reported_policies(store, utc_datetime(scope.start), utc_datetime(scope.end))
    return {(terms.service, terms.policy): terms for terms in found if _is_shown(scope, terms.service, terms.policy)}


def _is_shown(scope: Scope, service: str, policy: str) -> bool:
    return scope.filters.get("service", service) == service and scope.filters.get("policy", policy) == policy


def _overrides(api: OverrideApi, name: str) -> list[Override]:
    """Past ones too."""
    as_caller, _ = api.listed(past=None, limit=_MOST_OVERRIDES, caller=name)
    return as_caller + api.listed(past=None, limit=_MOST_OVERRIDES, target=fold(name))[0]
