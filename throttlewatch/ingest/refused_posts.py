"""Senders whose posts are refused for a fault of their own, such as a wrong token. No probe would meet that."""

import time
from collections.abc import AsyncIterator, Callable

from fastapi import Request
from starlette.exceptions import HTTPException

_REASONS = {
    400: "a body that cannot be read",
    401: "a wrong or missing token",
    403: "a token that may not write its service's events",
    413: "a body that is too large",
    415: "an unknown Content-Encoding or Content-Type",
}
_RECENT_SECONDS = 5
"""An emitter tries again sooner than this. A stray request is forgotten long before any alert."""
_MOST_SENDERS = 5


class RefusedPosts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._refused_at: dict[str, float] = {}

    async def watch(self, request: Request) -> AsyncIterator[None]:
        """A FastAPI dependency, to be listed before the one that checks the token."""
        try:
            yield
        except HTTPException as error:
            if reason := _REASONS.get(error.status_code):
                sender = f"{request.client.host[:64] if request.client else 'a socket'} sends {reason}"
                others = [(each, at) for each, at in self._refused_at.items() if each != sender]
                self._refused_at = dict([*others, (sender, self._clock())][-_MOST_SENDERS:])
            raise

    def recent(self) -> list[str]:
        """Each sender's address, and what it does wrong."""
        return sorted(sender for sender, at in self._refused_at.items() if self._clock() - at < _RECENT_SECONDS)
