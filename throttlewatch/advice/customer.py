"""Where one customer stands: their limits, their demand against each, and why they were refused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import Any

from throttlewatch.advice.explaining import changed_rate, explain, limit_override
from throttlewatch.advice.recommend import unit_of
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.customers import CustomerQueries
from throttlewatch.analytics.queries.demand.reports import PolicyReports, ReportedPolicy, reported_policies
from throttlewatch.analytics.queries.pages.scope import MINUTE_SECONDS, Scope, utc_datetime
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.state.override_records import Override

_MOST_BUCKETS = 180
_MOST_OVERRIDES = 1000


def refusals(store: EventStore, api: OverrideApi, scope: Scope, name: str, zone: tzinfo) -> list[dict[str, Any]]:
    policies, overrides = _reported(store, scope), _overrides(api, name)
    return [
        vars(found) | {"sentence": explain(found, policies.get((found.service, found.policy)), overrides, zone)}
        for found in CustomerQueries(store, scope, name).refusals()
    ]


def limits(store: EventStore, api: OverrideApi, scope: Scope, name: str) -> list[dict[str, Any]]:
    """Every policy, as running limiters have it or else as last reported, with the customer's demand where seen."""
    reported, overrides = _reported(store, scope), _overrides(api, name)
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
    return sorted(rows.values(), key=lambda row: (not row["demand"], row["service"], row["policy"]))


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
    return api.listed(past=None, limit=_MOST_OVERRIDES, caller=name)[0]
