"""Ends a request's SQL queries when its caller disconnects."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request

from throttlewatch.analytics.user_sql.jobs import cancelled_by


@asynccontextmanager
async def until_disconnect(request: Request) -> AsyncIterator[threading.Event]:
    """Read the body first. Setting the event cancels too."""
    left = threading.Event()

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        left.set()

    watcher = asyncio.create_task(watch())
    try:
        with cancelled_by(left):
            yield left
    finally:
        watcher.cancel()


async def cancels_queries(request: Request) -> AsyncIterator[None]:
    """A dependency for a route that takes no body."""
    async with until_disconnect(request):
        yield
