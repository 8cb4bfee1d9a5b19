"""A FastAPI dependency that puts one route under one policy."""

from collections.abc import AsyncIterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response

from throttlewatch import workarounds
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.decision import Response as Refusal
from throttlewatch.limiter.headers import TEXT
from throttlewatch.limiter.policies.hits import UnknownPolicy
from throttlewatch.limiter.policies.schema import ConfigError
from throttlewatch.limiter.web.asgi import AsgiAdapter, Identify, route_path

_NO_BODY = SimpleNamespace(receive=None)


class _RateLimited(HTTPException):
    def __init__(self, response: Refusal) -> None:
        retry_after = response.headers.get("retry-after")
        super().__init__(response.status, "Quota exceeded", {"retry-after": retry_after} if retry_after else None)
        self.response = response


async def _answer(_connection: HTTPConnection, refused: _RateLimited) -> Response:
    return Response(*refused.response)


class _DependencyAdapter(AsgiAdapter):
    async def read_body(self, connection: Any, most_bytes: int) -> bytes:
        """FastAPI may have consumed the body, and keeps only its form."""
        return urlencode((await connection.form()).multi_items()).encode() if connection.receive else b""


class RateLimit:
    """`Depends(RateLimit(limiter, "export"))` gives the `Decision`, or answers with the refusal.

    The policy's `path`, `regex` and `methods` are not asked. Mark it `manual: true` if the middleware is in use too.
    """

    def __init__(self, limiter: Limiter, policy: str, *, identify: Identify | None = None) -> None:
        if policy not in limiter.config.policies:
            raise UnknownPolicy(policy, limiter.config.policies)
        if limiter.config.policies[policy].max_body is not None:
            raise ConfigError(
                f"policies.{policy}.max_body: needs the middleware; FastAPI reads a body before dependencies"
            )
        self._adapter = _DependencyAdapter(None, limiter, identify, None)
        self._adapter.only = policy

    async def __call__(self, connection: HTTPConnection, response: Response) -> AsyncIterator[Decision]:
        adapter, scope, is_http = self._adapter, connection.scope, isinstance(connection, HTTPRequest)
        engine, method, path = adapter.engine, scope.get("method", "GET"), route_path(scope, "app_root_path")
        peer, outer = connection.client.host if connection.client else None, engine.serving.get()
        if outer is not None and outer.finished:  # A task or a connection has kept an earlier request's context.
            outer = None
        admission = await adapter.admit(scope, method, path, peer, scope, connection if is_http else _NO_BODY, outer)
        if admission is None or (decision := admission.decision) is None:
            yield Decision(True)
            return
        if admission.response is not None:
            workarounds.add_starlette_exception_handler(connection.scope, _RateLimited, _answer)
            raise _RateLimited(admission.response)
        # With no middleware, this admission is the outermost: it sends the headers, and later ones join it.
        if admission.outer is None and not workarounds.wrap_starlette_send(
            connection, lambda send: partial(adapter.send, admission, send)
        ):
            response.headers.update(dict(admission.headers(TEXT, ())))
        token = engine.serving.set(admission.outer or admission if is_http else None)
        try:
            with decision:
                yield decision
        finally:
            admission.finished = True
            engine.serving.reset(token)
