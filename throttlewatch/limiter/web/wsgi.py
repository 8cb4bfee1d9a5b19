"""Middleware for Flask, Django and any other WSGI application."""

from __future__ import annotations  # Or those of the inner function would be worked out for each request.

import io
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from http.client import responses as reasons
from types import CoroutineType
from typing import IO, Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.headers import TEXT
from throttlewatch.limiter.web import identity
from throttlewatch.limiter.web.adapter import HEADER_NAME, Adapter, Fields
from throttlewatch.limiter.web.identity import Identified
from throttlewatch.limiter.web.limits_endpoint import Absolute

Result = TypeVar("Result")

_CLOSES = "throttlewatch.closes"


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


class WsgiAdapter(Adapter):
    blocks = True
    header = staticmethod(header)

    def query(self, raw: WSGIEnvironment) -> str:
        return _text(raw.get("QUERY_STRING", ""))

    async def read_body(self, connection: Any, most_bytes: int) -> bytes:
        length, stream = identity.body_length(connection.get("CONTENT_LENGTH", "")), connection["wsgi.input"]
        if length is None and not connection.get("wsgi.input_terminated"):
            return b""  # Reading could block for ever, and the application is given no body either.
        wanted, body = most_bytes if length is None else min(length, most_bytes), bytearray()
        while len(body) < wanted and (chunk := stream.read(wanted - len(body))):
            body += chunk
        connection["wsgi.input"] = io.BufferedReader(_Rejoined(bytes(body), None if len(body) == length else stream))
        return bytes(body)

    def socket_peer(self, raw: WSGIEnvironment, connection: Any) -> str | None:
        """Werkzeug's ProxyFix replaces the peer, and keeps the real one."""
        peer: str | None = raw.get("werkzeug.proxy_fix.orig", raw).get("REMOTE_ADDR")
        return peer

    def add_user(self, raw: WSGIEnvironment, fields: Fields) -> None:
        if user := raw.get("REMOTE_USER"):
            fields["user"] = _text(user)

    def admit_blocking(
        self, environ: WSGIEnvironment, path: str, subject: Any, outer: Admission | None = None
    ) -> Admission | None:
        """`subject` is the environ, or a framework's own request."""
        method, peer = environ["REQUEST_METHOD"].upper(), environ.get("REMOTE_ADDR")
        if "?" in path:
            path = path.replace("?", "%3F")
        verdict = self.verdict(environ, method, path, peer, subject, subject, outer)
        return run_blocking(verdict) if type(verdict) is CoroutineType else verdict  # type: ignore[no-any-return]

    def observe_blocking(
        self, admission: Admission, status: int, headers: Iterable[tuple[str, str]], subject: Any
    ) -> None:
        retry_after = next((value for name, value in headers if name.lower() == "retry-after"), "")
        run_blocking(self.observe(admission, status, retry_after, subject))

    def serve(self, admission: Admission, application: Callable[..., Result], *given: Any) -> Result:
        """Call the application, so that its own checks join the admission."""
        token = self.engine.serving.set(admission)
        try:
            if (hold := admission.decision.hold) is not None:  # type: ignore[union-attr]
                hold.await_status()
            return application(*given)
        finally:
            admission.finished = True
            self.engine.serving.reset(token)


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


class _Closing:
    """A response's chunks, and something to do when they end or the server closes them."""

    def __init__(self, chunks: Iterable[bytes], on_end: Callable[[], object]) -> None:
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
        self._adapter = WsgiAdapter(app, limiter, identify, absolute)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if "werkzeug.socket" in environ and environ.get("wsgi.multiprocess") and environ.get(_CLOSES) is not self:
            environ[_CLOSES] = (
                self  # Flask's `run(processes=N)` forks for each request, and ends the child by `os._exit`.
            )
            return _Closing(self(environ, start_response), self.limiter.close)
        adapter, path = self._adapter, environ.get("PATH_INFO") or "/"
        admission = adapter.admit_blocking(environ, path if path.isascii() else _text(path), environ)
        if admission is None:
            return self.app(environ, start_response)
        if (response := admission.response) is not None:
            reason = reasons.get(response.status, "Refused")
            start_response(f"{response.status} {reason}", list(response.headers.items()))
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [response.body]
        hold = admission.decision.hold  # type: ignore[union-attr]

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], object]:
            if hold is not None:
                hold.refund(int(status[:3]))
            if status.startswith("429"):
                adapter.observe_blocking(admission, 429, headers, environ)
            if admission.claims or admission.inner:
                headers = headers + admission.headers(TEXT, map(HEADER_NAME, headers))
            return start_response(status, headers, exc_info)

        if hold is None:
            return adapter.serve(admission, self.app, environ, start)
        try:
            return _Closing(adapter.serve(admission, self.app, environ, start), hold.release)
        except BaseException:
            hold.release()
            raise
