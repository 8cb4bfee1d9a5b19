"""What callers are told: the headers of draft-ietf-httpapi-ratelimit-headers-10, `Retry-After` and problem bodies."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:
    from throttlewatch.limiter.model import Claim, Decision
    from throttlewatch.limiter.policy import Policy

QUOTA_EXCEEDED = "https://iana.org/assignments/http-problem-types#quota-exceeded"
EXPOSED = "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"

RawHeaders = list[tuple[bytes, bytes]]


class Response(NamedTuple):
    """A Flask view can return this as it is, and a Starlette one as `Response(*response)`."""

    body: bytes
    status: int
    headers: dict[str, str]


class Fields:
    """The constant parts of one policy's headers."""

    def __init__(self, policy: Policy, families: Collection[str]) -> None:
        self.standard, self.legacy = "ratelimit" in families, "x-ratelimit" in families
        name = f'"{policy.name}"'.encode()
        window = b'qu="concurrent-requests"' if policy.concurrent else b"w=%d" % math.ceil(policy.period)
        self.quota = (b"ratelimit-policy", b"%b;q=%d;%b" % (name, policy.limit, window))
        # A concurrency limit has no reset time, and `%.0r` swallows it.
        self.state = name.replace(b"%", b"%%") + (b";r=%d%.0r" if policy.concurrent else b";r=%d;t=%d")
        self.limit = (b"x-ratelimit-limit", b"%d" % policy.burst)


def limit_headers(claims: Sequence[Claim]) -> RawHeaders:
    """`RateLimit` lists every enforced policy; `X-RateLimit` tells of the tightest. Log-only ones stay unseen."""
    tightest = None
    quota = state = None
    for claim in claims:
        if not claim.policy.enforced:
            continue
        fields = claim.policy.fields
        seconds = ((claim.wait_us or claim.reset_us) + 999_999) // 1_000_000
        item = fields.state % (claim.remaining, seconds)
        if tightest is None or quota is None or state is None:
            tightest, reset, quota, state = claim, seconds, fields.quota, item
            continue
        quota, state = (quota[0], b"%b, %b" % (quota[1], fields.quota[1])), b"%b, %b" % (state, item)
        if (claim.wait_us, -claim.remaining) > (tightest.wait_us, -tightest.remaining):
            tightest, reset = claim, seconds
    if tightest is None or quota is None or state is None:
        return []
    fields = tightest.policy.fields
    headers = [quota, (b"ratelimit", state)] if fields.standard else []
    if fields.legacy:
        headers += (
            fields.limit,
            (b"x-ratelimit-remaining", b"%d" % tightest.remaining),
            (b"x-ratelimit-reset", b"%d" % reset),
        )
    return headers


def text_headers(claims: Sequence[Claim]) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode()) for name, value in limit_headers(claims)]


def refusal(decision: Decision) -> Response:
    violated = [claim.policy.name for claim in decision.claims if claim.wait_us and claim.policy.enforced]
    headers = {"content-type": "application/problem+json", "cache-control": "no-store"}
    headers.update(text_headers(decision.claims))
    if decision.retry_after:
        headers["retry-after"] = seconds = str(math.ceil(decision.retry_after))
        problem = {"type": QUOTA_EXCEEDED, "title": "Quota exceeded", "detail": f"Try again in {seconds} s."}
    else:
        most = min((claim.policy.config.max_body or 0 for claim in decision.claims if claim.oversize), default=0)
        problem = {"type": "about:blank", "title": "Content Too Large", "detail": f"Send at most {most} bytes."}
    body = {**problem, "status": decision.status, "violated-policies": violated or [str(decision.policy)]}
    return Response(msgspec.json.encode(body), decision.status, headers)


def cors_headers(origin: str, allowed: Collection[str]) -> dict[str, str]:
    """Let a script read a refusal, which the application's own CORS handling may never see."""
    if not origin:
        return {}
    headers = {"access-control-expose-headers": EXPOSED, "vary": "Origin"}
    if origin != "*" and origin in allowed:
        headers |= {"access-control-allow-origin": origin, "access-control-allow-credentials": "true"}
    elif "*" in allowed:
        headers["access-control-allow-origin"] = "*"
    return headers
