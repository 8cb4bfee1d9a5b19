"""The response headers of draft-ietf-httpapi-ratelimit-headers-10, `X-RateLimit-*`, and CORS for them."""

import math
from collections.abc import Callable, Collection

from throttlewatch.config.durations import MONTH_SECONDS

EXPOSED = "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"
LIMIT_HEADERS = frozenset(EXPOSED.lower().split(", ")[1:])
"""A response that has one of these is another limiter's to describe, and gets none of ours."""

_MOST_PIECES = 1024

RawHeaders = list[tuple[bytes, bytes]]
_Piece = tuple[bytes, tuple[bytes, bytes]]


class PolicyHeaders:
    """One policy's headers. Formatting a number costs more than the decision did, so the pieces are kept."""

    def __init__(self, name: str, limit: int, burst: int, period_seconds: float, families: Collection[str]) -> None:
        self._name, self._resets = f'"{name}"'.encode(), period_seconds > 0
        window = b"w=%d" % math.ceil(period_seconds) if self._resets else b'qu="concurrent-requests"'
        self._quota = (b"ratelimit-policy", b"%b;q=%d;%b" % (self._name, limit, window))
        self._limit = (b"x-ratelimit-limit", b"%d" % burst)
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


class MonthHeaders(PolicyHeaders):
    """Months differ in length, and so does the window."""

    def __init__(self, name: str, limit: int, month_seconds: Callable[[], int], families: Collection[str]) -> None:
        super().__init__(name, limit, limit, MONTH_SECONDS, families)
        self._month_seconds = month_seconds

    def add_to(self, headers: RawHeaders, remaining: int, reset_us: int) -> None:
        name, quota = self._quota
        self._quota = name, b"%b=%d" % (quota.rpartition(b"=")[0], self._month_seconds())
        super().add_to(headers, remaining, reset_us)


def _keep(pieces: dict[int, _Piece], number: int, piece: _Piece) -> _Piece:
    if len(pieces) >= _MOST_PIECES:
        pieces.clear()
    pieces[number] = piece
    return piece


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
