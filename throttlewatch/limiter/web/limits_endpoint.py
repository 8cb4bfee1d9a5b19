"""Tells callers their live limits."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.policies.addresses import Address
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.request import Request

Absolute = Callable[[Request], Mapping[str, Any]]
"""Gives a caller's limits that are not rates, such as a number of servers."""

_UNITS = {1: "SECOND", 60: "MINUTE", 3600: "HOUR", 86_400: "DAY", MONTH_SECONDS: "MONTH"}
_MOST_COUNTERS_SHOWN = 20


def claims_to_show(
    policies: Policies, request: Request, address: Address, overrides: Sequence[OverrideEntry]
) -> list[Claim]:
    """A claim on each counter that the caller has, or would get, under the enforced policies."""
    claims: list[Claim] = []
    for policy in () if policies.excludes(request, address) else policies.by_name.values():
        key = policy.key_of(request, address, ())
        if policy.enforced and policies.covers_caller(policy, request) and key is not None:
            keys = policy.recent_keys.of(request, address, _MOST_COUNTERS_SHOWN) if policy.recent_keys else []
            rate = policy.rate_for(address, overrides, request.plan, request.limits)
            claims += map(rate.claim, keys or [key]) if rate.is_shown else ()
    return claims


def limits_response(claims: list[Claim], now: float, absolute: Mapping[str, Any] | None) -> Response:
    """Where a caller has several counters under a policy, it shows the lowest."""
    lowest: dict[str, Claim] = {}
    for claim in claims:
        lowest[claim.policy.name] = min(lowest.get(claim.policy.name, claim), claim, key=lambda c: c.remaining)
    resources: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for name, claim in lowest.items():
        rate, match = claim.rate, claim.policy.config.match
        row = {
            "value": rate.limit,
            "remaining": claim.remaining,
            "unit": _UNITS.get(rate.period, f"{rate.period:g}s") if rate.period else "CONCURRENT",
            "next-available": datetime.fromtimestamp(
                math.ceil(now + claim.wait_us / 1e6) if claim.wait_us else int(now), UTC
            ),
            "policy": name,
        }
        rows = resources.setdefault((match.regex or match.path or "/", match.as_regex), [])
        rows += [{"verb": verb, **row} for verb in match.methods or ["ALL"]]
    limits: dict[str, Any] = {
        "rate": [{"uri": uri, "regex": regex, "limit": rows} for (uri, regex), rows in resources.items()]
    }
    if absolute is not None:
        limits["absolute"] = dict(absolute)
    body = msgspec.json.encode({"limits": limits})
    headers = {"content-type": "application/json", "cache-control": "no-store", "content-length": str(len(body))}
    return Response(body, 200, headers)
