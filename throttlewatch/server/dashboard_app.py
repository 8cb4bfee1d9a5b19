"""The web application of a process that serves the dashboard. No other process imports this."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch import NotFound
from throttlewatch.alerts.api import AlertApi
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.dashboard import assets
from throttlewatch.dashboard.routes import (
    alerts,
    audit,
    callers,
    clickhouse,
    customers,
    deny_list,
    events,
    health,
    incidents,
    offenders,
    override_form,
    overrides,
    overview,
    rules,
    sql,
    tuning,
)
from throttlewatch.dashboard.web import Viewer, render
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.readiness import Readiness
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.server.app import HttpError, create_app
from throttlewatch.server.people import login, management
from throttlewatch.server.people.access import CannotAuthenticate
from throttlewatch.server.people.exports import AuditExports
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.settings import Settings

PAGES = (
    overview,
    offenders,
    customers,
    deny_list,
    events,
    incidents,
    alerts,
    rules,
    override_form,
    overrides,
    callers,
    tuning,
    sql,
    health,
    audit,
)

MAX_PAGE_REQUESTS = 12
"""Requests for pages and panels served at once. The rest wait without a thread, which leaves threads for ingest."""


async def _take_turn(_: Viewer, request: Request) -> AsyncIterator[None]:
    async with request.app.state.page_requests:
        yield


_private = APIRouter(dependencies=[Depends(_take_turn)])
for _module in (*PAGES, management):
    _private.include_router(_module.router)


def create_dashboard_app(
    store: EventStore,
    alert_api: AlertApi,
    settings: Settings,
    tokens: Tokens,
    *,
    clock: Callable[[], float] = time.time,
) -> FastAPI:
    app = create_app(Sessions(alert_api.state, tokens, settings.oidc, clock), clock, _error_page)
    app.add_middleware(AuditExports, access=app.state.access)
    app.state.store, app.state.alert_api, app.state.settings = store, alert_api, settings
    app.state.override_api = OverrideApi(alert_api.state, store, settings, clock, alert_api.find)
    # Replaced by whoever runs a monitor.
    app.state.readiness = Readiness(Monitor(store, "dashboard", ["dashboard"], {}, clock=clock))
    app.include_router(assets.router)
    app.include_router(clickhouse.router())
    app.include_router(login.router(app.state.access, settings.oidc, settings.public_url, clock))
    app.state.page_requests = asyncio.Semaphore(MAX_PAGE_REQUESTS)
    app.router.routes += _private.routes  # `include_router` would analyse every route again.
    return app


async def _error_page(request: Request, cause: Exception) -> Response:
    """A page for a browser that navigates, and `{"detail": ...}` for everything else."""
    error = HttpError.of(cause)
    if isinstance(cause, NotFound):
        error = replace(error, status=404)
    if request.method != "GET" or "text/html" not in request.headers.get("accept", ""):
        return error.as_json()
    if error.status == 401 or isinstance(cause, CannotAuthenticate):
        return RedirectResponse(
            "/login?" + urlencode({"next": f"{request.url.path}?{request.url.query}".rstrip("?")}), 303
        )
    named = re.findall(r"`(\w+)`", error.detail)
    kept = {name: value for name, value in request.query_params.items() if name not in named}
    without_it = f"?{urlencode(kept)}" if len(kept) < len(request.query_params) else None
    return render(request, "error.html", None, error.status, detail=error.detail, without_it=without_it)
