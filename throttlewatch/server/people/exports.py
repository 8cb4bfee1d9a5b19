"""Audits exports. Whatever is sent as a file to save is one, so no route can forget to record it."""

from urllib.parse import unquote_plus

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from throttlewatch.server.people.access import Access
from throttlewatch.state import StateUnavailable


class AuditExports:
    """An entry names the URL, unless the route leaves other arguments for `Access.record` in `request.state.export`."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = False

        async def send_once_recorded(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start" and _is_file(message):
                try:
                    await self._access.offload(self._record, Request(scope))
                except StateUnavailable as error:
                    refused, detail = True, f"an export must be recorded in the audit: {error}"
                    await JSONResponse({"detail": detail}, 503, {"Retry-After": "5"})(scope, receive, send)
            if not refused:
                await send(message)

        await self._app(scope, receive, send_once_recorded)

    def _record(self, request: Request) -> None:
        if (actor := getattr(request.state, "actor", None)) and actor.may("viewer"):
            url = f"{request.url.path}?{unquote_plus(request.url.query)}".removesuffix("?")
            self._access.record(
                actor, "export", **getattr(request.state, "export", {"summary": "exported", "detail": url})
            )


def _is_file(start: Message) -> bool:
    return Headers(raw=start.get("headers", [])).get("content-disposition", "").startswith("attachment")
