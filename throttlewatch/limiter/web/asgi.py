"""Middleware for FastAPI, Starlette and any other ASGI application."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.headers import BYTES
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies, Templates
from throttlewatch.limiter.policies.proxies import X_FORWARDED_FOR
from throttlewatch.limiter.request import Request
from throttlewatch.limiter.web import identity, routes
from throttlewatch.limiter.web.gate import HEADER_NAME, Absolute, Gate
from throttlewatch.limiter.web.identity import Identified
from throttlewatch.limiter.web.inbox import App, Inbox, Message, Receive, Scope, Send
from throttlewatch.limiter.web.lifespan import Lifespan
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


class AsgiGate(Gate):
    def __init__(self, limiter: Limiter, identify: Identify | None, absolute: Absolute | None = None) -> None:
        super().__init__(limiter, header, absolute)
        self.identify = identify
        self.engine.misconfigurations.identifies |= identify is not None

    def stated(
        self, policies: Policies, route: MatchedRoute, scope: Scope, receive: Receive | None, body: bytes
    ) -> dict[str, Any]:
        """What the request's query, headers and body say."""
        query = scope.get("query_string", b"").decode(errors="replace")
        peer = self._direct_peer(scope, receive) if policies.config.identity.proxy_headers else None
        return {"query": query, **self.stated_fields(policies, route, scope, query, body, peer)}

    def add_user(self, scope: Scope, fields: dict[str, Any]) -> None:
        """The framework wins over headers."""
        if getattr(user := scope.get("user"), "is_authenticated", False):
            fields["user"] = _user_name(user)
            if scopes := getattr(scope.get("auth"), "scopes", None):
                fields["groups"] = scopes

    async def add_identity(self, scope: Scope, fields: dict[str, Any]) -> None:
        """`identify` wins over both."""
        if self.identify is not None:
            try:
                found: Any = self.identify(scope)
                fields |= identity.identity_fields(await found if hasattr(found, "__await__") else found)
            except Exception:
                self.identify_failed()

    def send(self, admission: Admission, send: Send, message: Message) -> Awaitable[None]:
        """Pass on a message of an admitted request's response."""
        if "status" in message:
            if message["status"] == 429 and admission.observed_as and not admission.refused:
                return self._observe_and_send(admission, send, message)
            if admission.claims or admission.routes:
                headers = [*message.get("headers", ())]
                headers += admission.headers(BYTES, map(HEADER_NAME, headers))
                message = {**message, "headers": headers}  # The application may send the same one again.
        return send(message)

    async def _observe_and_send(self, admission: Admission, send: Send, message: Message) -> None:
        fields: dict[str, Any] = {}
        if not admission.request.user:  # The application may have learnt who is calling.
            self.add_user(admission.raw, fields)
            await self.add_identity(admission.raw, fields)
        message["headers"] = headers = [*message.get("headers", ())]
        retry_after = next((value for name, value in headers if name.lower() == b"retry-after"), b"")
        self.observe(admission, 429, retry_after.decode("latin-1"), fields)
        await send(message)

    def read_request(
        self, policies: Policies, scope: Scope, method: str, path: str, receive: Receive | None, fields: dict[str, Any]
    ) -> Request:
        """Where uvicorn has put an entry of X-Forwarded-For in place of a listed proxy, take the proxy back.

        The caller wrote that entry if the proxy sets another header, or under `--forwarded-allow-ips='*'`.
        """
        peer = client[0] if (client := scope.get("client")) else None
        request = self.request(policies, scope, method, path, peer, fields)
        if not policies.behind_proxies or peer is None:
            return request
        reads_another = policies.proxies.header != X_FORWARDED_FOR
        forwarded_for = header(scope, X_FORWARDED_FOR) if reads_another else request.forwarded_for
        if peer in forwarded_for and (reads_another or "," in forwarded_for):
            direct = uvicorn_socket_peer(receive)
            if direct is not None and policies.proxies.trusts(policies.addresses[direct]):
                return replace(request, ip=direct)
            if direct is None and reads_another:
                self.say_once(f"`client_address_header` is not read, {_REPLACED}")
        return request

    def _direct_peer(self, scope: Scope, receive: Receive | None) -> str | None:
        """uvicorn may have replaced the peer by an entry of X-Forwarded-For, which vouches for no header."""
        client = scope.get("client")
        if not client or client[0] not in header(scope, X_FORWARDED_FOR):
            return client[0] if client else None
        if (peer := uvicorn_socket_peer(receive)) is not None:
            return peer
        self.say_once(f"Identity headers are ignored, {_REPLACED}")
        return "rewritten"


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
        self._engine = limiter.engine
        self._gate = AsgiGate(limiter, identify, absolute)
        self._lifespan = Lifespan(app, limiter)
        self._templates: Templates | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind == "http":
            method = scope["method"]
        elif kind == "websocket":
            method = "GET"
        else:
            return await (self._lifespan if kind == "lifespan" else self.app)(scope, receive, send)
        engine, gate, path = self._engine, self._gate, scope["path"]
        if scope.get("root_path") or "?" in path:
            path = route_path(scope)
        if self._templates is None:  # By the first request, the routes are all there.
            self._templates = routes.asgi_templates(self.app, scope.get("app"))
        policies = engine.policies
        route = policies.route(method, path, self._templates)
        if route.excluded and not route.shows_limits:
            return await self.app(scope, receive, send)
        fields: dict[str, Any] = {}
        inbox = None
        if route.detailed:
            body = b""
            if kind == "http" and (needed := gate.body_bytes_needed(policies, route, scope)):
                inbox = Inbox(receive)
                body = await inbox.body(needed)
            fields = gate.stated(policies, route, scope, receive, body)
        if policies.needs_caller:
            if "user" in scope:
                gate.add_user(scope, fields)
            if gate.identify is not None:
                await gate.add_identity(scope, fields)
        request = gate.read_request(policies, scope, method, path, receive, fields)
        if route.shows_limits and kind == "http" and (route.excluded or not engine.is_blocked(request)):
            await engine.store.atake(claims := gate.claims_to_show(policies, request), False)
            return await _respond(gate.limits(policies, request, claims), scope, send)
        admission = engine.begin(policies, route, request, None, header, scope)
        if admission is None:
            return await self.app(scope, inbox or receive, send)
        if (decision := admission.decision) is None:
            if not admission.may_queue:
                decision = await engine.adecide(admission)
            else:
                inbox = inbox or Inbox(receive)
                if (decision := await inbox.unless_disconnected(partial(engine.adecide, admission))) is None:
                    return None
        if not decision.allowed:
            return await _respond(gate.refusal(decision, scope), scope, send)
        hold, send = decision.hold, partial(gate.send, admission, send)
        # Each message of a WebSocket that its handler checks is a request of its own.
        token = engine.serving.set(admission if kind == "http" else None)
        try:
            await self.app(scope, inbox or receive, send if hold is None else _settling(hold, send))
        finally:
            admission.finished = True
            if hold is not None:
                hold.release()
            engine.serving.reset(token)


def _settling(hold: Hold, send: Send) -> Send:
    """Gives back before it sends, so that the client's next request finds its refund or its slot there."""

    async def settle_and_send(message: Message) -> None:
        pending = None
        if message["type"] in _RESPONSE_STARTS:
            pending = hold.refund(message.get("status", 101))
        elif message["type"] in _RESPONSE_BODIES and not message.get("more_body"):
            pending = hold.release()
        if pending is not None:
            await pending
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
