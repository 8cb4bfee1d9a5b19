"""What the ASGI and WSGI middleware share: from an HTTP request to its claims, and from a decision to a response."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from operator import itemgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.limiter.admission import Admission, ReadHeader
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision, Response
from throttlewatch.limiter.headers import cors_headers
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.request import Request
from throttlewatch.limiter.web import identity

log = logging.getLogger("throttlewatch.limiter")

Absolute = Callable[[Request], Mapping[str, Any]]
"""Gives a caller's limits that are not rates, such as a number of servers, for the limits endpoint."""

HEADER_NAME = itemgetter(0)

_UNITS = {1: "SECOND", 60: "MINUTE", 3600: "HOUR", 86_400: "DAY", MONTH_SECONDS: "MONTH"}
_MOST_COUNTERS_SHOWN = 20
_LONGEST_WAIT_SECONDS = 10**9


class Gate:
    """`raw` is an ASGI scope or a WSGI environ, and `header` reads a header from one."""

    def __init__(self, limiter: Limiter, header: ReadHeader, absolute: Absolute | None = None) -> None:
        self.engine, self.header, self._absolute = limiter.engine, header, absolute
        self._said: set[str] = set()

    def say_once(self, message: str, with_traceback: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, exc_info=with_traceback)

    def identify_failed(self) -> None:
        self.say_once("`identify` failed. Requests for which it fails are limited as anonymous ones.", True)

    def wants_form(self, policies: Policies, route: MatchedRoute, raw: Any) -> bool:
        asked = route.wants_client and "form" in policies.config.identity.client_from
        return asked and identity.has_small_form(partial(self.header, raw))

    def body_bytes_needed(self, policies: Policies, route: MatchedRoute, raw: Any) -> int:
        """How much of the body must be read before deciding. One byte past a cap shows that it is over."""
        needed = identity.MAX_FORM_BYTES + 1 if self.wants_form(policies, route, raw) else 0
        if route.max_body is not None and self.declared_length(raw) is None:
            needed = max(needed, route.max_body + 1)
        return needed

    def declared_length(self, raw: Any) -> int | None:
        return (
            None if self.header(raw, "transfer-encoding") else identity.body_length(self.header(raw, "content-length"))
        )

    def stated_fields(
        self, policies: Policies, route: MatchedRoute, raw: Any, query: str, body: bytes, direct_peer: str | None
    ) -> dict[str, Any]:
        """The fields of a request that come from its headers and body. `direct_peer` is at the socket's other end."""
        config, header = policies.config.identity, partial(self.header, raw)
        fields: dict[str, Any] = {"api_key": identity.api_key(config, header)}
        if route.max_body is not None:
            fields["body_size"] = self.declared_length(raw) or len(body)
        if config.client_from and (route.wants_client or route.shows_limits):
            form = body if len(body) <= identity.MAX_FORM_BYTES and self.wants_form(policies, route, raw) else b""
            fields["client"] = identity.stated_client(config, header, query, form)
        if config.proxy_headers and policies.proxies.trusts(policies.addresses[direct_peer]):
            fields |= identity.from_proxy(config, header)
        return fields

    def request(
        self, policies: Policies, raw: Any, method: str, path: str, peer: str | None, fields: dict[str, Any]
    ) -> Request:
        header = self.header
        if policies.behind_proxies:
            fields["forwarded_for"] = header(raw, policies.proxies.header)
        if method == "OPTIONS" and header(raw, "access-control-request-method") and header(raw, "origin"):
            fields["preflight"] = not header(raw, "transfer-encoding") and not self.declared_length(raw)
        return Request(method, path, peer, **fields) if fields else Request(method, path, peer)

    def observe(self, admission: Admission, status: int, retry_after: str, fields: dict[str, Any]) -> None:
        """Record the application's own refusal. `fields` are what is known of the caller now that it has run."""
        admission.request = replace(admission.request, **fields)
        self.engine.recorder.record_observed(admission, status, _wait_us(retry_after, self.engine.clock()))

    def refusal(self, decision: Decision, raw: Any) -> Response:
        response = decision.response()
        response.headers.update(cors_headers(self.header(raw, "origin"), self.engine.policies.config.cors_origins))
        response.headers["content-length"] = str(len(response.body))
        return response

    def claims_to_show(self, policies: Policies, request: Request) -> list[Claim]:
        """A claim on each counter that the caller has, or would get, under the enforced policies."""
        address, claims = policies.address(request), []
        if policies.excludes(request, address):
            return []
        for policy in policies.by_name.values():
            if policy.enforced and policies.covers_caller(policy, request):
                key = policy.key_of(request, address, ())
                keys = policy.counters.recent(request, address, _MOST_COUNTERS_SHOWN) if policy.counters else []
                if key is not None:
                    claims += [Claim(policy.for_address(address), each, 1) for each in keys or [key]]
        self.engine.change_limits(claims, self.engine.overrides.find(request, address))
        return claims

    def limits(self, policies: Policies, request: Request, claims: list[Claim]) -> Response:
        """The limits endpoint's answer. Where a caller has several counters under a policy, it shows the lowest."""
        lowest: dict[str, Claim] = {}
        for claim in claims:
            lowest[claim.policy.name] = min(lowest.get(claim.policy.name, claim), claim, key=lambda c: c.remaining)
        resources: dict[tuple[str, str], list[dict[str, Any]]] = {}
        now = self.engine.clock()
        for claim in lowest.values():
            policy, match = claim.policy, claim.policy.config.match
            available = datetime.fromtimestamp(math.ceil(now + claim.wait_us / 1e6) if claim.wait_us else int(now), UTC)
            unit = "CONCURRENT" if policy.concurrent else _UNITS.get(policy.period, f"{policy.period:g}s")
            resources.setdefault((match.regex or match.path or "/", match.as_regex), []).extend(
                {
                    "verb": verb,
                    "value": policy.limit,
                    "remaining": claim.remaining,
                    "unit": unit,
                    "next-available": available,
                    "policy": policy.name,
                }
                for verb in match.methods or ["ALL"]
            )
        limits: dict[str, Any] = {
            "rate": [{"uri": uri, "regex": regex, "limit": rows} for (uri, regex), rows in resources.items()]
        }
        if self._absolute is not None:
            limits["absolute"] = dict(self._absolute(replace(request, ip=policies.address(request).text)))
        body = msgspec.json.encode({"limits": limits})
        headers = {"content-type": "application/json", "cache-control": "no-store", "content-length": str(len(body))}
        return Response(body, 200, headers)


def _wait_us(retry_after: str, now: float) -> int:
    """`Retry-After` is seconds or a date. 0 if it is neither."""
    try:
        if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", retry_after):
            seconds = float(retry_after)
        else:
            date = parsedate_to_datetime(retry_after)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except (ValueError, OverflowError):
        return 0
    return round(min(max(seconds, 0), _LONGEST_WAIT_SECONDS) * 1e6)
