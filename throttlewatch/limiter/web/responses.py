"""What callers are told: the headers of draft-ietf-httpapi-ratelimit-headers-10, `Retry-After` and problem bodies."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:
    from throttlewatch.limiter.model import Claim, Decision
    from throttlewatch.limiter.policies.policy import Policy

QUOTA_EXCEEDED = "https://iana.org/assignments/http-problem-types#quota-exceeded"
EXPOSED = "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"

_MOST_PIECES = 1024

RawHeaders = list[tuple[bytes, bytes]]
_Piece = tuple[bytes, tuple[bytes, bytes]]


class Response(NamedTuple):
    """A Flask view can return this as it is, and a Starlette one as `Response(*response)`."""

    body: bytes
    status: int
    headers: dict[str, str]


class Fields:
    """One policy's headers. Formatting a number costs more than the decision did, so the pieces are kept."""

    def __init__(self, policy: Policy, families: Collection[str]) -> None:
        self._name, self._resets = f'"{policy.name}"'.encode(), not policy.concurrent
        window = b"w=%d" % math.ceil(policy.period) if self._resets else b'qu="concurrent-requests"'
        self._quota = (b"ratelimit-policy", b"%b;q=%d;%b" % (self._name, policy.limit, window))
        self._limit = (b"x-ratelimit-limit", b"%d" % policy.burst)
        self._standard, self._legacy = "ratelimit" in families, "x-ratelimit" in families
        self._by_remaining: dict[int, _Piece] = {}
        self._by_reset: dict[int, _Piece] = {}

    def add_to(self, headers: RawHeaders, remaining: int, reset_us: int) -> None:
        """`RateLimit` lists every policy that is added. `X-RateLimit` tells of the one with the least remaining."""
        seconds = (reset_us + 999_999) // 1_000_000
        state, remaining_header = self._by_remaining.get(remaining) or self._remaining_piece(remaining)
        reset, reset_header = self._by_reset.get(seconds) or self._reset_piece(seconds)
        if not headers:
            if self._standard:
                headers += self._quota, (b"ratelimit", state + reset)
            if self._legacy:
                headers += self._limit, remaining_header, reset_header
            return
        if self._standard:
            headers[0] = headers[0][0], headers[0][1] + b", " + self._quota[1]
            headers[1] = headers[1][0], headers[1][1] + b", " + state + reset
        if self._legacy and (remaining, -seconds) < (int(headers[-2][1]), -int(headers[-1][1])):
            headers[-3:] = self._limit, remaining_header, reset_header

    def _remaining_piece(self, remaining: int) -> _Piece:
        piece = b"%b;r=%d" % (self._name, remaining), (b"x-ratelimit-remaining", b"%d" % remaining)
        return _keep(self._by_remaining, remaining, piece)

    def _reset_piece(self, seconds: int) -> _Piece:
        piece = b";t=%d" % seconds if self._resets else b"", (b"x-ratelimit-reset", b"%d" % seconds)
        return _keep(self._by_reset, seconds, piece)


def _keep(pieces: dict[int, _Piece], number: int, piece: _Piece) -> _Piece:
    if len(pieces) >= _MOST_PIECES:
        pieces.clear()
    pieces[number] = piece
    return piece


def limit_headers(claims: Sequence[Claim], so_far: RawHeaders | None = None) -> RawHeaders:
    """Log-only policies stay unseen. `so_far`, the headers of the request's other policies, is added to."""
    headers = so_far or []
    for claim in claims:
        if claim.policy.enforced:
            claim.policy.fields.add_to(headers, claim.remaining, claim.wait_us or claim.reset_us)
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
