"""Sends a limiter's last events when an ASGI server shuts down."""

import asyncio

from throttlewatch.limiter import lifecycle
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.inbox import App, Message, Receive, Scope, Send


class FlushAtShutdown:
    """For an ASGI application with no `RateLimitMiddleware`. Without `limiter`, it closes all those of the process.

    uvicorn ends the process by a signal straight after shutdown, so `atexit` never runs.
    """

    def __init__(self, app: App, limiter: Limiter | None = None) -> None:
        self.app, self._limiter = app, limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self.app(scope, receive, send)
        limiter, takes_part = self._limiter, False

        async def listen() -> Message:
            nonlocal takes_part
            takes_part = True
            return await receive()

        async def answer(message: Message) -> None:
            nonlocal takes_part
            takes_part = True
            if message["type"] == "lifespan.startup.complete" and limiter is not None:
                limiter.engine.begin_serving()
            elif message["type"].startswith("lifespan.shutdown"):
                await asyncio.to_thread(lifecycle.close_all if limiter is None else limiter.close)
            await send(message)

        try:
            await self.app(scope, listen, answer)
        except Exception:
            if takes_part:
                raise
        if not takes_part:  # Django does not.
            for _ in ("startup", "shutdown"):
                await answer({"type": f"{(await receive())['type']}.complete"})
        return None
