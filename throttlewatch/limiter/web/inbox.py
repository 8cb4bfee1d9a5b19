"""Reading ahead on an ASGI connection without taking anything from the application."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping
from typing import Any

from throttlewatch.limiter.decision import Decision

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_QUEUED_BODY_BYTES = 65_536


class Inbox:
    """A `receive` that first hands over what the limiter has read."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._size, self._more, self._disconnected = 0, True, False

    async def __call__(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()

    async def _read(self) -> None:
        message = await self._receive()
        self._messages.append(message)
        self._size += len(message.get("body", b""))
        self._more = message.get("more_body", False)
        self._disconnected = message["type"].endswith(".disconnect")

    async def body(self, most_bytes: int) -> bytes:
        """The whole body, or at least `most_bytes` of it."""
        while self._more and self._size < most_bytes:
            await self._read()
        return b"".join(message.get("body", b"") for message in self._messages)

    async def unless_disconnected(
        self, decide: Callable[[Callable[[], object]], Coroutine[Any, Any, Decision]]
    ) -> Decision | None:
        """Run `decide`, which calls its argument when it has to wait. A client that leaves then gives up its place."""
        this, watcher, gone = asyncio.current_task(), None, False
        assert this is not None

        async def watch() -> None:
            nonlocal gone
            while not self._disconnected:
                if (self._more and self._size >= _QUEUED_BODY_BYTES) or len(self._messages) > _QUEUED_BODY_BYTES:
                    return
                await self._read()
                await asyncio.sleep(0)
            gone = this.cancel()

        def on_queued() -> None:
            nonlocal watcher
            watcher = watcher or asyncio.create_task(watch())

        try:
            return await decide(on_queued)
        except asyncio.CancelledError:
            if gone and not this.uncancel():
                return None
            raise
        finally:
            if watcher is not None:
                watcher.cancel()
