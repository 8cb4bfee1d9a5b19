"""Middleware for FastAPI, Starlette and any other ASGI application."""

from collections.abc import Awaitable, Callable
from functools import partial
from types import CoroutineType
from typing import Any

from msgspec.structs import replace

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision, Response
from throttlewatch.limiter.headers import BYTES
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.policies.matching import Policies, Templates
from throttlewatch.limiter.policies.proxies import X_FORWARDED_FOR
from throttlewatch.limiter.request import Request
from throttlewatch.limiter.web import routes
from throttlewatch.limiter.web.adapter import HEADER_NAME, Adapter, Fields
from throttlewatch.limiter.web.identity import Identified
from throttlewatch.limiter.web.inbox import App, ClientGone, Inbox, Message, Receive, Scope, Send
from throttlewatch.limiter.web.lifespan import Lifespan
from throttlewatch.limiter.web.limits_endpoint import Absolute
from throttlewatch.workarounds import uvicorn_socket_peer

Identify = Callable[[Scope], Identified | Awaitable[Identified]]

_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_RESPONSE_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_REPLACED = (
    "because the server has replaced the proxy's address by the client's. "
    "Start uvicorn with --no-proxy-headers; `trusted_proxies` does that work."
)


def header(scope: Scope, name: str) -> str:
    wanted, found = name.encode(), b""
    for key, value in scope["headers"]:
        if key == wanted:
            found = found + b", " + value if found else value
    return found.decode(errors="replace") if found else ""


def route_path(scope: Scope, root_key: str = "root_path") -> str:
    """The path as the application's routes see it."""
    path: str = scope["path"]
    if (root := scope.get(root_key, scope.get("root_path"))) and (path + "/").startswith(root.rstrip("/") + "/"):
        path = path[len(root.rstrip("/")) :] or "/"
    return path.replace("?", "%3F") if "?" in path else path


class AsgiAdapter(Adapter):
    """A request's `connection` has its `receive`, as an `Inbox` does."""

    blocks = False
    header = staticmethod(header)

    def read_templates(self, raw: Scope) -> Templates:
        return routes.asgi_templates(self._app, raw.get("app"), raw.get("router"))

    def query(self, raw: Scope) -> str:
        return str(raw.get("query_string", b""), errors="replace")

    async def read_body(self, connection: Any, most_bytes: int) -> bytes:
        body: bytes = await connection.body(most_bytes)
        return body

    def socket_peer(self, raw: Scope, connection: Any) -> str | None:
        client = raw.get("client")
        if not client or client[0] not in header(raw, X_FORWARDED_FOR):
            return client[0] if client else None
        if (peer := uvicorn_socket_peer(connection.receive)) is not None:
            return peer
        self.say_once(f"Identity headers are ignored, {_REPLACED}")
        return "rewritten"

    def add_user(self, raw: Scope, fields: Fields) -> None:
        if "user" in raw and getattr(user := raw["user"], "is_authenticated", False):
            fields["user"] = _user_name(user)
            if scopes := getattr(raw.get("auth"), "scopes", None):
                fields["groups"] = scopes

    def restore_proxy(self, policies: Policies, request: Request, raw: Scope, connection: Any) -> Request:
        """uvicorn puts an entry of X-Forwarded-For in the place of a local proxy.

        The caller wrote that entry if the proxy sets another header, or under `--forwarded-allow-ips='*'`.
        """
        reads_another = policies.proxies.header != X_FORWARDED_FOR
        forwarded_for = header(raw, X_FORWARDED_FOR) if reads_another else request.forwarded_for
        if request.ip is not None and request.ip in forwarded_for and (reads_another or "," in forwarded_for):
            direct = uvicorn_socket_peer(connection.receive)
            if direct is not None and policies.proxies.trusts(policies.addresses[direct]):
                return replace(request, ip=direct)
            if direct is None and reads_another:
                self.say_once(f"`client_address_header` is not read, {_REPLACED}")
        return request

    def decide(self, admission: Admission, connection: Any) -> Awaitable[Decision]:
        if admission.may_queue and type(connection) is Inbox:
            return connection.unless_disconnected(partial(self.engine.adecide, admission))
        return self.engine.adecide(admission)

    def send(self, admission: Admission, send: Send, message: Message) -> Awaitable[None]:
        """Pass on a message of an admitted request's response."""
        if "status" in message:
            if message["status"] == 429 and admission.observed_as and not admission.refused:
                return self._observe_and_send(admission, send, message)
            if admission.claims or admission.inner:
                headers = [*message.get("headers", ())]
                headers += admission.headers(BYTES, map(HEADER_NAME, headers))
                message = {**message, "headers": headers}  # The application may send the same one again.
        return send(message)

    async def _observe_and_send(self, admission: Admission, send: Send, message: Message) -> None:
        message["headers"] = headers = [*message.get("headers", ())]
        retry_after = next((value for name, value in headers if name.lower() == b"retry-after"), b"")
        await self.observe(admission, 429, retry_after.decode("latin-1"), admission.raw)
        await send(message)


def _user_name(user: Any) -> str | None:
    for attribute in ("identity", "username", "display_name"):
        try:
            if name := getattr(user, attribute, None):
                return str(name)
        except NotImplementedError:
            continue
    return None


class RateLimitMiddleware:
    """Limits HTTP requests and WebSocket handshakes, and flushes the limiter's events at shutdown.

    `identify` takes the ASGI scope and returns an `Identity`, a dict or None. It may be a coroutine function.
    """

    def __init__(
        self, app: App, limiter: Limiter, *, identify: Identify | None = None, absolute: Absolute | None = None
    ) -> None:
        self.app, self.limiter = app, limiter
        self._adapter = AsgiAdapter(app, limiter, identify, absolute)
        self._lifespan, self._send = Lifespan(app, limiter), self._adapter.send

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind == "http":
            method = scope["method"]
        elif kind == "websocket":
            method = "GET"
        else:
            return await (self._lifespan if kind == "lifespan" else self.app)(scope, receive, send)
        adapter, path, client, inbox = self._adapter, scope["path"], scope.get("client"), Inbox(receive, kind == "http")
        if scope.get("root_path") or "?" in path:
            path = route_path(scope)
        admission = adapter.verdict(scope, method, path, client[0] if client else None, scope, inbox, None)
        if type(admission) is CoroutineType:
            try:
                admission = await admission
            except ClientGone:
                return None
            if inbox.messages is not None:
                receive = inbox
        if admission is None:
            return await self.app(scope, receive, send)
        if admission.response is not None:
            return await _respond(admission.response, scope, send)
        app, hold, send = self.app, admission.decision.hold, partial(self._send, admission, send)
        # Each message of a WebSocket that its handler checks is a request of its own.
        token = adapter.engine.serving.set(admission if kind == "http" else None)
        try:
            await app(scope, receive, send if hold is None else _settling(hold, send))
        finally:
            admission.finished = True
            if hold is not None:
                hold.release()
            adapter.engine.serving.reset(token)


def _settling(hold: Hold, send: Send) -> Send:
    """Gives back before it sends, so that the client's next request finds its refund or its slot there."""

    async def settle_and_send(message: Message) -> None:
        pending = None
        if message["type"] in _RESPONSE_STARTS:
            pending = hold.refund(message.get("status", 101))
        elif message["type"] in _RESPONSE_BODIES and not message.get("more_body"):
            pending = hold.release()
        for giving_back in pending or ():
            await giving_back
        await send(message)

    return settle_and_send


async def _respond(response: Response, scope: Scope, send: Send) -> None:
    prefix = "websocket." if scope["type"] == "websocket" else ""
    if prefix and "websocket.http.response" not in (scope.get("extensions") or ()):
        await send({"type": "websocket.close", "code": 1013})
        return
    headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
    await send({"type": f"{prefix}http.response.start", "status": response.status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": response.body})
