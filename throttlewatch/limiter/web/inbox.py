"""Reading ahead on an ASGI connection without taking anything from the application."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping
from typing import Any

from msgspec import Struct

from throttlewatch.limiter.decision import Decision

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_QUEUED_BODY_BYTES = 65_536


class ClientGone(Exception):
    """It left while its request waited in a queue."""


class Inbox(Struct):
    """A `receive` that first hands over what the limiter has read, if it has read any `messages`."""

    receive: Receive
    _more: bool
    messages: deque[Message] | None = None
    _size: int = 0
    _disconnected: bool = False

    async def __call__(self) -> Message:
        return self.messages.popleft() if self.messages else await self.receive()

    async def _read(self) -> None:
        message = await self.receive()
        self.messages = self.messages or deque()
        self.messages.append(message)
        self._size += len(message.get("body", b""))
        self._more = message.get("more_body", False)
        self._disconnected = message["type"].endswith(".disconnect")

    async def body(self, most_bytes: int) -> bytes:
        """The whole body, or at least `most_bytes` of it."""
        while self._more and self._size < most_bytes:
            await self._read()
        return b"".join(message.get("body", b"") for message in self.messages or ())

    async def unless_disconnected(
        self, decide: Callable[[Callable[[], object]], Coroutine[Any, Any, Decision]]
    ) -> Decision:
        """Run `decide`, which calls its argument when it has to wait. A client that leaves then gives up its place."""
        this, watcher, gone = asyncio.current_task(), None, False
        assert this is not None

        async def watch() -> None:
            nonlocal gone
            while not self._disconnected:
                if (self._more and self._size >= _QUEUED_BODY_BYTES) or len(self.messages or ()) > _QUEUED_BODY_BYTES:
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
                raise ClientGone from None
            raise
        finally:
            if watcher is not None:
                watcher.cancel()
