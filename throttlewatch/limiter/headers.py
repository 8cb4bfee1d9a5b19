"""The response headers of draft-ietf-httpapi-ratelimit-headers-10, `X-RateLimit-*`, and CORS for them."""

import math
from collections.abc import Callable, Collection
from typing import AnyStr, Generic

EXPOSED = "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset"
EXPOSE_HEADERS = "access-control-expose-headers"

_MOST_PIECES = 1024

Headers = list[tuple[AnyStr, AnyStr]]
_Piece = tuple[AnyStr, tuple[AnyStr, AnyStr]]


class Spelling(Generic[AnyStr]):
    """Headers are text under WSGI, and bytes under ASGI."""

    def __init__(self, of: Callable[[str], AnyStr]) -> None:
        self.of: Callable[[str], AnyStr] = of
        self.limit_names: frozenset[AnyStr] = frozenset(map(of, EXPOSED.lower().split(", ")[1:]))
        self.expose: tuple[AnyStr, AnyStr] = of(EXPOSE_HEADERS), of(EXPOSED)


TEXT, BYTES = Spelling(str), Spelling(str.encode)


class PolicyHeaders(Generic[AnyStr]):
    """One policy's headers. Formatting a number costs more than the decision did, so the pieces are kept."""

    def __init__(
        self,
        spelling: Spelling[AnyStr],
        name: str,
        limit: int,
        burst: int,
        period_seconds: Callable[[], float],
        families: Collection[str],
    ) -> None:
        spell = spelling.of
        self._spell: Callable[[str], AnyStr] = spell
        self._name, self._amount, self._period_seconds = f'"{name}"', limit, period_seconds
        self._standard, self._legacy = "ratelimit" in families, "x-ratelimit" in families
        self._standard_name: AnyStr = spell("ratelimit")
        self._comma: AnyStr = spell(", ")
        self._limit: tuple[AnyStr, AnyStr] = spell("x-ratelimit-limit"), spell(str(burst))
        self._quota: tuple[AnyStr, AnyStr] = self._quota_header()
        self._by_remaining: dict[int, _Piece[AnyStr]] = {}
        self._by_reset: dict[int, _Piece[AnyStr]] = {}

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
        window = f"w={math.ceil(seconds)}" if (seconds := self._period_seconds()) else 'qu="concurrent-requests"'
        return self._spell("ratelimit-policy"), self._spell(f"{self._name};q={self._amount};{window}")

    def _remaining_piece(self, remaining: int) -> _Piece[AnyStr]:
        return self._keep(self._by_remaining, remaining, f"{self._name};r={remaining}", "x-ratelimit-remaining")

    def _reset_piece(self, seconds: int) -> _Piece[AnyStr]:
        return self._keep(
            self._by_reset, seconds, f";t={seconds}" if self._period_seconds() else "", "x-ratelimit-reset"
        )

    def _keep(self, pieces: dict[int, _Piece[AnyStr]], number: int, part: str, legacy_name: str) -> _Piece[AnyStr]:
        if len(pieces) >= _MOST_PIECES:
            pieces.clear()
        spell = self._spell
        piece = pieces[number] = spell(part), (spell(legacy_name), spell(str(number)))
        return piece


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
