"""Sends a limiter's last events when an ASGI server shuts down."""

import asyncio

from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.web.inbox import App, Message, Receive, Scope, Send


class Lifespan:
    """Passes lifespan messages on, and answers them for an application that takes no part."""

    def __init__(self, app: App, limiter: Limiter) -> None:
        self.app, self._limiter = app, limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limiter, takes_part = self._limiter, False

        async def listen() -> Message:
            nonlocal takes_part
            takes_part = True
            return await receive()

        async def answer(message: Message) -> None:
            nonlocal takes_part
            takes_part = True
            if message["type"] == "lifespan.startup.complete":
                limiter.runtime.begin_serving()
            elif message["type"].startswith("lifespan.shutdown"):
                await asyncio.to_thread(limiter.close)
            await send(message)

        try:
            await self.app(scope, listen, answer)
        except Exception:
            if takes_part:
                raise
        if not takes_part:  # Django does not.
            for _ in ("startup", "shutdown"):
                await answer({"type": f"{(await receive())['type']}.complete"})
