"""Middleware for Flask, Django and any other WSGI application."""

from __future__ import annotations  # Or those of the inner function would be worked out for each request.

import io
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from http.client import responses as reasons
from typing import IO, Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision, Response
from throttlewatch.limiter.headers import TEXT
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies, Templates
from throttlewatch.limiter.web import identity, routes
from throttlewatch.limiter.web.gate import HEADER_NAME, Absolute, Gate
from throttlewatch.limiter.web.identity import Identified

Result = TypeVar("Result")
Outcome = Response | tuple[Admission, Decision] | None
"""A response to send in the application's place, or an admitted request, or None for an excluded one."""


def _text(value: str) -> str:
    """WSGI gives bytes as Latin-1."""
    return value if value.isascii() else value.encode("latin-1", "replace").decode(errors="replace")


@cache
def _environ_key(name: str) -> str:
    key = name.upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else "HTTP_" + key


def header(environ: WSGIEnvironment, name: str) -> str:
    value: str = environ.get(_environ_key(name), "")
    return value and _text(value)


class WsgiGate(Gate):
    """A request's `subject` is what `read_body` and `identify` take: the environ, or a framework's own object."""

    def __init__(
        self,
        limiter: Limiter,
        read_routes: Callable[[], Templates],
        read_body: Callable[[Any, int], bytes],
        identify: Callable[[Any], Identified] | None,
        absolute: Absolute | None,
    ) -> None:
        super().__init__(limiter, header, absolute)
        self._read_routes, self._read_body, self._identify = read_routes, read_body, identify
        self._templates: Templates | None = None

    def admit(self, environ: WSGIEnvironment, path: str, subject: Any, outer: Admission | None = None) -> Outcome:
        """With `outer`, the policies that it was not put to are applied as part of the same request."""
        engine = self.engine
        policies, method, path = engine.policies, environ["REQUEST_METHOD"].upper(), path.replace("?", "%3F")
        if self._templates is None:  # By the first request, the routes are all there.
            self._templates = self._read_routes()
        route = policies.route(method, path, self._templates)
        if route.excluded and not route.shows_limits:
            return None
        fields = self._fields(policies, route, environ, subject) if route.detailed else {}
        if policies.needs_caller:
            self._add_identity(environ, subject, fields)
        request = self.request(policies, environ, method, path, environ.get("REMOTE_ADDR"), fields)
        if route.shows_limits and (route.excluded or not engine.is_blocked(request)):
            engine.store.take(claims := self.claims_to_show(policies, request), False)
            return self.limits(policies, request, claims)
        if outer is None and route.matches and not request.user:
            route = self.plan_for_anonymous(policies, route, environ, path)
        admission = engine.begin(policies, route, request, outer, header, environ)
        if admission is None:
            return None
        if (decision := admission.decision) is None:
            decision = engine.decide(admission)
        if decision.hold is not None:
            decision.hold.await_status()
        if outer is not None:
            engine.add_route(admission)
        return (admission, decision) if decision.allowed else self.refusal(decision, environ)

    def _add_identity(self, environ: WSGIEnvironment, subject: Any, fields: dict[str, Any]) -> None:
        if user := environ.get("REMOTE_USER"):
            fields["user"] = _text(user)
        if (identify := self._identify) is not None:
            try:
                fields |= identity.identity_fields(identify(subject))
            except Exception:
                self.identify_failed()

    def observe_response(
        self, admission: Admission, status: int, headers: Iterable[tuple[str, str]], subject: Any
    ) -> None:
        """For a response that refuses. The application may have learnt who is calling."""
        if admission.observed_as and not admission.refused:
            fields: dict[str, Any] = {}
            if not admission.request.user:
                self._add_identity(admission.raw, subject, fields)
            retry_after = next((value for name, value in headers if name.lower() == "retry-after"), "")
            self.observe(admission, status, retry_after, fields)

    def plan_for_anonymous(
        self, policies: Policies, route: MatchedRoute, environ: WSGIEnvironment, path: str
    ) -> MatchedRoute:
        """A framework that has yet to learn who is calling can leave some policies for later."""
        return route

    def serve(
        self, admission: Admission, decision: Decision, application: Callable[..., Result], *given: Any
    ) -> Result:
        """Call the application, so that its own checks join the admission and an exception frees the slots."""
        token = self.engine.serving.set(admission)
        try:
            return application(*given)
        except BaseException:
            decision.release()
            raise
        finally:
            admission.finished = True
            self.engine.serving.reset(token)

    def _fields(
        self, policies: Policies, route: MatchedRoute, environ: WSGIEnvironment, subject: Any
    ) -> dict[str, Any]:
        needed, query = self.body_bytes_needed(policies, route, environ), _text(environ.get("QUERY_STRING", ""))
        body = self._read_body(subject, needed) if needed else b""
        # Werkzeug's ProxyFix replaces the peer, and keeps the real one here.
        peer = environ.get("werkzeug.proxy_fix.orig", environ).get("REMOTE_ADDR")
        return {"query": query, **self.stated_fields(policies, route, environ, query, body, peer)}


class _Rejoined(io.RawIOBase):
    """The start of a body that has been read, then the rest."""

    def __init__(self, start: bytes, rest: IO[bytes] | None) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._start.read(len(buffer)) or (self._rest.read(len(buffer)) if self._rest else b"")
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _read_ahead(environ: WSGIEnvironment, most_bytes: int) -> bytes:
    length, stream = identity.body_length(environ.get("CONTENT_LENGTH", "")), environ["wsgi.input"]
    if length is None and not environ.get("wsgi.input_terminated"):
        return b""  # Reading could block for ever, and the application is given no body either.
    wanted, body = most_bytes if length is None else min(length, most_bytes), bytearray()
    while len(body) < wanted and (chunk := stream.read(wanted - len(body))):
        body += chunk
    environ["wsgi.input"] = io.BufferedReader(_Rejoined(bytes(body), None if len(body) == length else stream))
    return bytes(body)


class _Closing:
    """A response's chunks, and something to do when they end or the server closes them."""

    def __init__(self, chunks: Iterable[bytes], on_end: Callable[[], None]) -> None:
        self._chunks, self._on_end = chunks, on_end

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._chunks
        finally:
            self._on_end()

    def close(self) -> None:
        try:
            getattr(self._chunks, "close", lambda: None)()
        finally:
            self._on_end()


class WSGIRateLimitMiddleware:
    """`identify` takes the WSGI environ and returns an `Identity`, a dict or None."""

    def __init__(
        self,
        app: WSGIApplication,
        limiter: Limiter,
        *,
        identify: Callable[[WSGIEnvironment], Identified] | None = None,
        absolute: Absolute | None = None,
    ) -> None:
        self.app, self.limiter = app, limiter
        self._gate = WsgiGate(limiter, partial(routes.wsgi_templates, app), _read_ahead, identify, absolute)
        limiter.engine.misconfigurations.identifies |= identify is not None

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        outcome = self._gate.admit(environ, _text(environ.get("PATH_INFO") or "/"), environ)
        if outcome is None:
            return self.app(environ, start_response)
        if isinstance(outcome, Response):
            start_response(f"{outcome.status} {reasons.get(outcome.status, 'Refused')}", list(outcome.headers.items()))
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [outcome.body]
        admission, decision = outcome

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], object]:
            if decision.hold is not None:
                decision.hold.refund(int(status[:3]))
            if status.startswith("429"):
                self._gate.observe_response(admission, 429, headers, environ)
            if admission.claims or admission.routes:
                headers = headers + admission.headers(TEXT, map(HEADER_NAME, headers))
            return start_response(status, headers, exc_info)

        chunks = self._gate.serve(admission, decision, self.app, environ, start)
        return chunks if decision.hold is None else _Closing(chunks, decision.release)
