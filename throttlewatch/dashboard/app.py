"""Puts the web application together."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from throttlewatch.analytics.store import Store
from throttlewatch.dashboard.access import Access, Tokens
from throttlewatch.dashboard.settings import DashboardSettings


def create_app(
    store: Store,
    desk: Any,
    settings: DashboardSettings,
    tokens: Tokens,
    *,
    pages: bool = True,
    clock: Callable[[], float] = time.time,
) -> FastAPI:
    """Without `pages` there is only `/healthz`, and `app.state.access` for routers that are added later."""
    app = FastAPI(openapi_url=None)
    app.state.access = Access(tokens, clock)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    return app
