"""The response headers of draft-ietf-httpapi-ratelimit-headers-10, `X-RateLimit-*`, and CORS for them."""

import math
from collections.abc import Callable, Collection
from typing import AnyStr, Generic

from throttlewatch.limiter.algorithms import SECOND_US, Algorithm
from throttlewatch.limiter.cache import Cache

EXPOSED = "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"
EXPOSE_HEADERS = "access-control-expose-headers"

_MOST_PIECES = 1024

Headers = list[tuple[AnyStr, AnyStr]]
_Piece = tuple[AnyStr, tuple[AnyStr, AnyStr]]


class HeaderForm(Generic[AnyStr]):
    """Headers are text under WSGI, and bytes under ASGI."""

    def __init__(self, of: Callable[[str], AnyStr]) -> None:
        self.of: Callable[[str], AnyStr] = of
        self.limit_names: frozenset[AnyStr] = frozenset(map(of, EXPOSED.lower().split(", ")[1:]))
        self.expose: tuple[AnyStr, AnyStr] = of(EXPOSE_HEADERS), of(EXPOSED)


TEXT, BYTES = HeaderForm(str), HeaderForm(str.encode)


class PolicyHeaders(Generic[AnyStr]):
    """One policy's headers. Formatting a number costs more than the decision did, so the pieces are kept."""

    def __init__(self, form: HeaderForm[AnyStr], name: str, rate: Algorithm, families: Collection[str]) -> None:
        self._encode: Callable[[str], AnyStr] = form.of
        self._name, self._rate, encode = f'"{name}"', rate, form.of
        self._standard, self._legacy = "ratelimit" in families, "x-ratelimit" in families
        self._standard_name: AnyStr = encode("ratelimit")
        self._comma: AnyStr = encode(", ")
        self._limit: tuple[AnyStr, AnyStr] = encode("x-ratelimit-limit"), encode(str(rate.capacity))
        self._quota: tuple[AnyStr, AnyStr] = self._quota_header()
        self._by_remaining: Cache[int, _Piece[AnyStr]] = Cache(_MOST_PIECES, patience=0)
        self._by_reset: Cache[int, _Piece[AnyStr]] = Cache(_MOST_PIECES, patience=0)

    def add_to(self, headers: Headers[AnyStr], remaining: int, reset_us: int) -> None:
        """`RateLimit` lists every policy that is added. `X-RateLimit` tells of the one with the least remaining."""
        seconds = (reset_us + 999_999) // 1_000_000
        state, remaining_header = self._by_remaining.get(remaining) or self._remaining_piece(remaining)
        reset, reset_header = self._by_reset.get(seconds) or self._reset_piece(seconds)
        if not headers:
            if self._standard:
                headers += self._quota, (self._standard_name, state + reset)
            if self._legacy:
                headers += self._limit, remaining_header, reset_header
            return
        if self._standard:
            headers[0] = headers[0][0], headers[0][1] + self._comma + self._quota[1]
            headers[1] = headers[1][0], headers[1][1] + self._comma + state + reset
        if self._legacy and (remaining, -seconds) < (int(headers[-2][1]), -int(headers[-1][1])):
            headers[-3:] = self._limit, remaining_header, reset_header

    def _quota_header(self) -> tuple[AnyStr, AnyStr]:
        period_us = self._rate.period_us
        window = f"w={math.ceil(period_us / SECOND_US)}" if period_us else 'qu="concurrent-requests"'
        return self._encode("ratelimit-policy"), self._encode(f"{self._name};q={self._rate.limit};{window}")

    def _remaining_piece(self, remaining: int) -> _Piece[AnyStr]:
        legacy = self._encode("x-ratelimit-remaining"), self._encode(str(remaining))
        return self._by_remaining.keep(remaining, (self._encode(f"{self._name};r={remaining}"), legacy))

    def _reset_piece(self, seconds: int) -> _Piece[AnyStr]:
        legacy = self._encode("x-ratelimit-reset"), self._encode(str(seconds))
        return self._by_reset.keep(seconds, (self._encode(f";t={seconds}" if self._rate.period_us else ""), legacy))


class MonthHeaders(PolicyHeaders[AnyStr]):
    """Months differ in length, and so does the window."""

    def add_to(self, headers: Headers[AnyStr], remaining: int, reset_us: int) -> None:
        self._quota: tuple[AnyStr, AnyStr] = self._quota_header()
        PolicyHeaders.add_to(self, headers, remaining, reset_us)


def cors_headers(origin: str, allowed: Collection[str]) -> dict[str, str]:
    """Let a script read a refusal, which the application's own CORS handling may never see."""
    if not origin:
        return {}
    headers = {EXPOSE_HEADERS: EXPOSED, "vary": "Origin"}
    if origin != "*" and origin in allowed:
        headers |= {"access-control-allow-origin": origin, "access-control-allow-credentials": "true"}
    elif "*" in allowed:
        headers["access-control-allow-origin"] = "*"
    return headers
