"""Middleware for FastAPI, Starlette and any other ASGI application."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.model import Request, Visit
from throttlewatch.limiter.policies.matching import Plan, Rules, Templates
from throttlewatch.limiter.web import identity, routes
from throttlewatch.limiter.web.gate import Absolute, Gate
from throttlewatch.limiter.web.identity import Identified
from throttlewatch.limiter.web.inbox import App, Inbox, Message, Receive, Scope, Send
from throttlewatch.limiter.web.lifespan import Lifespan
from throttlewatch.limiter.web.responses import RawHeaders, Response, limit_headers

Identify = Callable[[Scope], Identified | Awaitable[Identified]]

_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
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

    def peer(self, rules: Rules, scope: Scope, receive: Receive | None) -> str | None:
        if not (client := scope.get("client")):
            return None
        forwarded_for = header(scope, "x-forwarded-for") if rules.behind_proxies else ""
        return _restored_peer(rules, client[0], forwarded_for, receive)

    def _direct_peer(self, scope: Scope, receive: Receive | None) -> str | None:
        """uvicorn may have replaced the peer by an entry of X-Forwarded-For, which vouches for no header."""
        client = scope.get("client")
        if not client or client[0] not in header(scope, "x-forwarded-for"):
            return client[0] if client else None
        if (peer := _socket_peer(receive)) is not None:
            return peer
        self.say_once(
            "Identity headers are ignored, because the server has replaced the proxy's address by the client's. "
            "Start uvicorn with --no-proxy-headers; `trusted_proxies` does that work."
        )
        return "rewritten"


def _socket_peer(receive: Receive | None) -> str | None:
    """The other end of uvicorn's socket: empty for a Unix socket, None where other middleware has hidden it."""
    transport = getattr(getattr(receive, "__self__", None), "transport", None)
    if transport is None:
        return None
    peer = transport.get_extra_info("peername")
    return str(peer[0]) if isinstance(peer, tuple) else ""


def _restored_peer(rules: Rules, peer: str, forwarded_for: str, receive: Receive | None) -> str:
    """Where uvicorn has put an entry of X-Forwarded-For in place of a listed proxy, take the proxy back.

    With `--forwarded-allow-ips='*'` it picks the first entry, which is whatever the caller wrote.
    """
    if "," in forwarded_for and peer in forwarded_for:
        direct = _socket_peer(receive)
        if direct is not None and rules.proxies.trusts(rules.addresses[direct]):
            return direct
    return peer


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
        self._lifespan = Lifespan(app, limiter)
        self._templates: Templates | None = _unread
        self._anonymous = identify is None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind == "http":
            method = scope["method"]
        elif kind == "websocket":
            method = "GET"
        else:
            return await (self._lifespan if kind == "lifespan" else self.app)(scope, receive, send)
        engine, path, client = self._engine, scope["path"], scope.get("client")
        if scope.get("root_path") or "?" in path:
            path = route_path(scope)
        rules = engine.rules
        plan = rules.plans.get((method, path, self._templates)) or self._plan(rules, method, path, scope)
        visit = hold = None
        if plan.by_address and not plan.detailed and client and self._anonymous and "user" not in scope:
            if rules.behind_proxies:
                forwarded_for = header(scope, "x-forwarded-for")
                peer = _restored_peer(rules, client[0], forwarded_for, receive)
                address = rules.proxies.client(rules.addresses[peer], forwarded_for)
            else:
                address = rules.addresses[client[0]]
            headers: RawHeaders | None = [] if rules.sends_headers else None
            if engine.admit_at_once(plan, address.key, headers) is not None:
                visit = Visit(Request(method, path), address, plan.endpoint, [], header, scope, plan.lane, headers)
        if visit is None:
            if (admission := await self._admit(rules, plan, method, path, scope, receive, send)) is None:
                return None
            visit, hold, receive = admission
            visit.headers = limit_headers(visit.claims)
        if visit.headers:
            send = partial(_send_with_headers, send, visit)
        # Each message of a WebSocket that its handler checks is a request of its own.
        token = engine.visit.set(visit if kind == "http" else None)
        try:
            await self.app(scope, receive, send if hold is None else _settling(hold, send))
        finally:
            visit.finished = True
            if hold is not None:
                hold.release()
            engine.visit.reset(token)

    def _plan(self, rules: Rules, method: str, path: str, scope: Scope) -> Plan:
        if self._templates is _unread:
            self._templates = routes.asgi_templates(self.app) or routes.asgi_templates(scope.get("app"))
        return rules.plan(method, path, self._templates)

    async def _admit(
        self, rules: Rules, plan: Plan, method: str, path: str, scope: Scope, receive: Receive, send: Send
    ) -> tuple[Visit, Hold | None, Receive] | None:
        """None if the request has been dealt with: refused, abandoned, answered here, or excluded and served."""
        engine, gate = self._engine, self._gate
        fields: dict[str, Any] = {}
        inbox = visit = None
        if not plan.excluded or plan.shows_limits:
            if plan.detailed or not self._anonymous or "user" in scope:
                body = b""
                if plan.detailed and scope["type"] == "http" and (needed := gate.body_bytes_needed(rules, plan, scope)):
                    inbox = Inbox(receive)
                    body = await inbox.body(needed)
                fields = await gate.fields(rules, plan, scope, receive, body)
            visit = gate.visit(rules, plan, scope, method, path, gate.peer(rules, scope, receive), fields)
        if visit is None:
            await self.app(scope, inbox or receive, send)
            return None
        if plan.shows_limits and scope["type"] == "http":
            await engine.store.atake(claims := gate.claims_to_show(rules, visit), False)
            await _respond(gate.limits(visit, claims), scope, send)
            return None
        if plan.queues:
            inbox = inbox or Inbox(receive)
            decision = await inbox.unless_disconnected(partial(engine.adecide, visit, True))
        else:
            decision = engine.decide(visit, False) if engine.in_memory else await engine.adecide(visit, False)
        if decision is not None and decision.allowed:
            return visit, decision.hold, inbox or receive
        if decision is not None:
            await _respond(gate.refusal(decision, scope), scope, send)
        return None


def _unread(path: str) -> None:
    """Stands for the application's routes until the first request, by which time they are all there."""


def _send_with_headers(send: Send, visit: Visit, message: Message) -> Awaitable[None]:
    # A refusal from the handler has its own.
    if message["type"] == "http.response.start" and not visit.refused:
        message["headers"] = [*message.get("headers", ()), *(visit.headers or ())]
    return send(message)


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
