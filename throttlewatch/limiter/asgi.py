"""Middleware for FastAPI, Starlette and any other ASGI application."""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from throttlewatch.limiter import identity, routes
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.identity import Identified
from throttlewatch.limiter.model import Decision, Visit
from throttlewatch.limiter.responses import Response, limit_headers
from throttlewatch.limiter.rules import Plan, Rules, Templates
from throttlewatch.limiter.web import Absolute, Gate

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Identify = Callable[[Scope], Identified | Awaitable[Identified]]

_QUEUED_BODY_BYTES = 65_536
_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start")
_RESPONSE_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


def header(scope: Scope, name: str) -> str:
    wanted, found = name.encode(), b""
    for key, value in scope["headers"]:
        if key == wanted:
            found = found + b", " + value if found else value
    return found.decode(errors="replace")


def route_path(scope: Scope, root_key: str = "root_path") -> str:
    """The path as the application's routes see it."""
    path: str = scope["path"]
    if (root := scope.get(root_key, scope.get("root_path"))) and (path + "/").startswith(root.rstrip("/") + "/"):
        path = path[len(root.rstrip("/")) :] or "/"
    return path.replace("?", "%3F") if "?" in path else path


class Inbox:
    """A `receive` that first hands over what the limiter has read ahead."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._reading: asyncio.Task[Any] | None = None
        self._size, self._more = 0, True
        self.disconnected = False

    async def _read(self) -> None:
        message = await self._receive()
        self._messages.append(message)
        self._size += len(message.get("body", b"")) or 1
        self._more = message.get("more_body", False)
        self.disconnected = message["type"].endswith(".disconnect")

    async def body(self, most_bytes: int) -> bytes:
        """The whole body, or at least `most_bytes` of it."""
        size = 0
        while self._more and size < most_bytes:
            await self._read()
            size += len(self._messages[-1].get("body", b""))
        return b"".join(message.get("body", b"") for message in self._messages)

    async def unless_disconnected(self, deciding: asyncio.Future[Any], queued: asyncio.Future[Any]) -> None:
        """Wait for the decision. While the request is queued, a client that leaves gives up its place."""
        try:
            await asyncio.wait([deciding, queued], return_when=asyncio.FIRST_COMPLETED)
            while not deciding.done() and not self.disconnected:
                if self._size < _QUEUED_BODY_BYTES or not self._more:
                    self._reading = asyncio.create_task(self._read())
                    await asyncio.wait([deciding, self._reading], return_when=asyncio.FIRST_COMPLETED)
                    if self._reading.done():
                        self._reading.result()
                else:
                    await asyncio.wait([deciding])
        except BaseException:
            if deciding.done() and not deciding.cancelled() and not deciding.exception():
                deciding.result().release()
            raise
        finally:
            deciding.cancel()

    def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()

    async def __call__(self) -> Message:
        if not self._messages and self._reading is not None and not self._reading.done():
            await asyncio.shield(self._reading)
        return self._messages.popleft() if self._messages else await self._receive()


class AsgiGate(Gate):
    def __init__(self, limiter: Limiter, identify: Identify | None, absolute: Absolute | None = None) -> None:
        super().__init__(limiter, header, absolute)
        self.identify = identify

    async def fields(
        self, rules: Rules, plan: Plan, scope: Scope, receive: Receive | None, body: bytes
    ) -> dict[str, Any]:
        """All that is known of the caller. `identify` wins over the framework, and that over headers."""
        query = scope.get("query_string", b"").decode(errors="replace")
        fields: dict[str, Any] = {"query": query}
        if rules.reads_identity or plan.max_body is not None:
            peer = self._direct_peer(scope, receive) if rules.config.identity.proxy_headers else None
            fields |= self.stated_fields(rules, plan, scope, query, body, peer)
        if getattr(user := scope.get("user"), "is_authenticated", False):
            fields["user"] = _user_name(user)
            if scopes := getattr(scope.get("auth"), "scopes", None):
                fields["groups"] = scopes
        if self.identify is not None:
            try:
                found = self.identify(scope)
                fields |= identity.identity_fields(await found if inspect.isawaitable(found) else found)
            except Exception:
                self.identify_failed()
        return fields

    def _direct_peer(self, scope: Scope, receive: Receive | None) -> str | None:
        """uvicorn may have replaced the peer by an entry of X-Forwarded-For, which vouches for no header."""
        client = scope.get("client")
        if not client or client[0] not in header(scope, "x-forwarded-for"):
            return client[0] if client else None
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        if transport is not None:
            peer = transport.get_extra_info("peername")
            return peer[0] if isinstance(peer, tuple) else None
        self.say_once(
            "Identity headers are ignored, because the server has replaced the proxy's address by the client's. "
            "Start uvicorn with --no-proxy-headers; `trusted_proxies` does that work."
        )
        return "rewritten"


def _user_name(user: Any) -> str | None:
    for attribute in ("identity", "username", "display_name"):
        with suppress(NotImplementedError):
            if name := getattr(user, attribute, None):
                return str(name)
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
        self._templates: Templates | None = None
        self._routes_read = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind != "http" and kind != "websocket":
            return await (self._lifespan if kind == "lifespan" else self.app)(scope, receive, send)
        if not self._routes_read:
            self._templates = routes.asgi_templates(self.app) or routes.asgi_templates(scope.get("app"))
            self._routes_read = True
        engine, gate = self._engine, self._gate
        rules, method, path = engine.rules, scope.get("method", "GET"), route_path(scope)
        plan = rules.plan(method, path, self._templates)
        if plan.excluded and not plan.shows_limits:
            return await self.app(scope, receive, send)

        fields: dict[str, Any] = {}
        inbox = None
        if plan.detailed or gate.identify is not None or "user" in scope:
            body = b""
            if kind == "http" and (needed := gate.body_bytes_needed(rules, plan, scope)):
                inbox = Inbox(receive)
                body = await inbox.body(needed)
            fields = await gate.fields(rules, plan, scope, receive, body)
        client = scope.get("client")
        visit = gate.visit(rules, plan, scope, method, path, client[0] if client else None, fields)
        if visit is None:
            return await self.app(scope, inbox or receive, send)
        if plan.shows_limits and kind == "http":
            await engine.store.atake(claims := gate.claims_to_show(rules, visit), False)
            return await _respond(gate.limits(visit, claims), scope, send)
        if plan.queues:
            return await self._serve_queued(visit, scope, inbox or Inbox(receive), send)
        decision = engine.decide(visit, False) if engine.in_memory else await engine.adecide(visit, False)
        return await self._serve(visit, decision, scope, inbox or receive, send)

    async def _serve_queued(self, visit: Visit, scope: Scope, inbox: Inbox, send: Send) -> None:
        queued: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        deciding = asyncio.create_task(self._engine.adecide(visit, True, queued.cancel))
        try:
            await inbox.unless_disconnected(deciding, queued)
            if deciding.done():
                await self._serve(visit, deciding.result(), scope, inbox, send)
        finally:
            inbox.close()

    async def _serve(self, visit: Visit, decision: Decision, scope: Scope, receive: Receive, send: Send) -> None:
        if not decision.allowed:
            return await _respond(self._gate.refusal(decision, scope), scope, send)
        hold = decision.hold

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and not visit.refused:
                message["headers"] = [*message.get("headers", ()), *limit_headers(visit.claims)]
            return send(message)

        async def send_and_give_back(message: Message) -> None:
            # Before sending, so that the client's next request finds its slot or its refund there.
            pending = None
            if hold is not None and message["type"] in (*_RESPONSE_STARTS, "websocket.accept"):
                pending = hold.refund(message.get("status", 101))
            elif hold is not None and message["type"] in _RESPONSE_BODIES and not message.get("more_body"):
                pending = hold.release()
            if pending is not None:
                await pending
            await send_with_headers(message)

        # Each message of a WebSocket that its handler checks is a request of its own.
        token = self._engine.visit.set(visit if scope["type"] == "http" else None)
        try:
            await self.app(scope, receive, send_with_headers if hold is None else send_and_give_back)
        finally:
            visit.finished = True
            if hold is not None:
                hold.release()
            self._engine.visit.reset(token)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Servers may end the process by a signal straight after shutdown, so `atexit` is too late for events."""
        received: list[str] = []
        answered = False

        async def listen() -> Message:
            message = await receive()
            received.append(message["type"])
            return message

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = True
            if message["type"] == "lifespan.startup.complete":
                self._engine.begin_serving()
            elif message["type"].startswith("lifespan.shutdown"):
                await asyncio.to_thread(self.limiter.close)
            await send(message)

        try:
            await self.app(scope, listen, answer)
        except Exception:
            if received or answered:
                raise
        if not received and not answered:  # The application, as Django does, takes no part in lifespan.
            for _ in ("startup", "shutdown"):
                await answer({"type": f"{(await receive())['type']}.complete"})


async def _respond(response: Response, scope: Scope, send: Send) -> None:
    prefix = "websocket." if scope["type"] == "websocket" else ""
    if prefix and "websocket.http.response" not in (scope.get("extensions") or ()):
        await send({"type": "websocket.close", "code": 1013})
        return
    headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
    await send({"type": f"{prefix}http.response.start", "status": response.status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": response.body})
