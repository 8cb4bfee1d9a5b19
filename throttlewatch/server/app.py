"""What the web application of every process has: access checks, safe headers, errors and `/healthz`."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Self

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import StoreError
from throttlewatch.analytics.user_sql.guard import QueryBusy
from throttlewatch.server.people.access import Access
from throttlewatch.server.people.sessions import Sessions
from throttlewatch.state import StateUnavailable

_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class HttpError:
    status: int
    detail: str
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, cause: Exception) -> Self:
        if isinstance(cause, HTTPException):
            return cls(cause.status_code, cause.detail, cause.headers)
        if isinstance(cause, RequestValidationError):
            return cls(400, "; ".join(f"`{problem['loc'][-1]}`: {problem['msg']}" for problem in cause.errors()))
        if isinstance(cause, StoreError | QueryBusy | StateUnavailable):
            return cls(503, str(cause), {"Retry-After": "5"})
        return cls(400, str(cause))

    def as_json(self) -> Response:
        return JSONResponse({"detail": self.detail}, self.status, self.headers)


async def _error_as_json(request: Request, cause: Exception) -> Response:
    return HttpError.of(cause).as_json()


def create_app(
    sessions: Sessions,
    clock: Callable[[], float] = time.time,
    on_error: Callable[[Request, Exception], Awaitable[Response]] = _error_as_json,
) -> FastAPI:
    """Routers that are added later check their callers with `app.state.access`."""
    app = FastAPI(openapi_url=None)
    app.state.access, app.state.clock = Access(sessions), clock
    app.add_middleware(_SafeHeaders)
    for failure in (HTTPException, RequestValidationError, ThrottlewatchError):
        app.add_exception_handler(failure, on_error)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    return app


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
