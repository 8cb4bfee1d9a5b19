"""Puts the web application together."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.api import AlertApi, NotFound
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.guard import QueryBusy
from throttlewatch.dashboard import assets
from throttlewatch.dashboard.routes import alerts, events, health, offenders, overview, sql, tuning
from throttlewatch.dashboard.web import render
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.server import login
from throttlewatch.server.access import Access, Tokens

ROUTERS = (overview.router, offenders.router, events.router, alerts.router, tuning.router, sql.router, health.router)

MAX_PAGE_REQUESTS = 12
"""Requests for pages and panels served at once. The rest wait without a thread, which leaves threads for ingest."""

_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create_app(
    store: EventStore,
    alert_api: AlertApi,
    settings: OverrideSettings,
    tokens: Tokens,
    *,
    pages: bool = True,
    clock: Callable[[], float] = time.time,
) -> FastAPI:
    """Without `pages` there is only `/healthz`, and `app.state.access` for routers that are added later."""
    app = FastAPI(openapi_url=None)
    app.state.store, app.state.alert_api, app.state.settings, app.state.clock = store, alert_api, settings, clock
    app.state.access = access = Access(tokens, clock)
    app.state.has_pages = pages
    app.add_middleware(_SafeHeaders)
    for failure in (HTTPException, RequestValidationError, ThrottlewatchError):
        app.add_exception_handler(failure, _explain)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    if pages:
        app.include_router(assets.router)
        app.include_router(login.router(access, clock))
        app.include_router(_private_routes(access))
    return app


def _private_routes(access: Access) -> APIRouter:
    readers = asyncio.Semaphore(MAX_PAGE_REQUESTS)

    async def take_turn() -> AsyncIterator[None]:
        async with readers:
            yield

    private = APIRouter(dependencies=[Depends(access.require("viewer")), Depends(take_turn)])
    for router in ROUTERS:
        private.include_router(router)

    @private.post("/logout")
    async def log_out() -> Response:
        response = Response(status_code=204)
        response.delete_cookie(access.cookie, httponly=True)
        return response

    return private


async def _explain(request: Request, error: Exception) -> Response:
    """A page for a browser that navigates, and `{"detail": ...}` for everything else."""
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        status, detail = 400, "; ".join(f"`{problem['loc'][-1]}`: {problem['msg']}" for problem in error.errors())
    elif isinstance(error, StoreError | QueryBusy):
        status, detail, headers = 503, str(error), {"Retry-After": "5"}
    else:
        status, detail = 404 if isinstance(error, NotFound) else 400, str(error)
    navigates = request.method == "GET" and "text/html" in request.headers.get("accept", "")
    if not (navigates and request.app.state.has_pages):
        return JSONResponse({"detail": detail}, status, headers)
    if status == 401:
        return RedirectResponse(
            "/login?" + urlencode({"next": f"{request.url.path}?{request.url.query}".rstrip("?")}), 303
        )
    return render(request, "error.html", None, status, detail=detail)


class _SafeHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)
