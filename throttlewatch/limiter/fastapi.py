"""A FastAPI dependency that puts one route under one policy."""

from collections.abc import AsyncIterator
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response

from throttlewatch import workarounds
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.decision import Response as Refusal
from throttlewatch.limiter.headers import TEXT
from throttlewatch.limiter.policies.hits import UnknownPolicy
from throttlewatch.limiter.policies.matching import Templates
from throttlewatch.limiter.policies.schema import ConfigError
from throttlewatch.limiter.web import routes
from throttlewatch.limiter.web.asgi import AsgiGate, Identify, route_path


class _RateLimited(HTTPException):
    def __init__(self, response: Refusal) -> None:
        retry_after = response.headers.get("retry-after")
        super().__init__(response.status, "Quota exceeded", {"retry-after": retry_after} if retry_after else None)
        self.response = response


async def _answer(_connection: HTTPConnection, refused: _RateLimited) -> Response:
    return Response(*refused.response)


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
        self._engine, self._policy = limiter.engine, policy
        self._gate = AsgiGate(limiter, identify)
        self._templates: Templates | None = None

    async def __call__(self, connection: HTTPConnection, response: Response) -> AsyncIterator[Decision]:
        engine, admission = self._engine, await self._begin(connection)
        if admission is None:
            yield Decision(True)
            return
        decision = await engine.adecide(admission)
        for giving_back in engine.add_route(admission):
            await giving_back
        if not decision.allowed:
            workarounds.add_starlette_exception_handler(connection.scope, _RateLimited, _answer)
            raise _RateLimited(self._gate.refusal(decision, connection.scope))
        # With no middleware, this admission is the outermost: it sends the headers, and later ones join it.
        if admission.outer is None and not workarounds.wrap_starlette_send(
            connection, lambda send: partial(self._gate.send, admission, send)
        ):
            response.headers.update(dict(admission.headers(TEXT, ())))
        token = engine.serving.set(admission.outer or admission if isinstance(connection, HTTPRequest) else None)
        try:
            with decision:
                yield decision
        finally:
            admission.finished = True
            engine.serving.reset(token)

    async def _begin(self, connection: HTTPConnection) -> Admission | None:
        """None for a request that is excluded."""
        scope, gate, policies = connection.scope, self._gate, self._engine.policies
        if self._policy not in policies.by_name:
            raise UnknownPolicy(self._policy, policies.by_name)
        outer = self._engine.serving.get()
        if outer is not None and outer.finished:  # A task or a connection has kept an earlier request's context.
            outer = None
        if outer is None and self._templates is None:
            self._templates = routes.asgi_templates(scope.get("router"))
        method, path = scope.get("method", "GET"), route_path(scope, "app_root_path")
        route = policies.match_route(method, path, self._templates, only=self._policy)
        if route.excluded:
            return None
        receive = connection.receive if isinstance(connection, HTTPRequest) else None
        fields = gate.stated(policies, route, scope, receive, b"")
        gate.add_user(scope, fields)
        await gate.add_identity(scope, fields)
        if isinstance(connection, HTTPRequest) and not fields.get("client") and gate.wants_form(policies, route, scope):
            client = (await connection.form()).get(policies.config.identity.client_parameter)
            fields["client"] = str(client or "").strip() or None
        if outer is not None:
            known = {
                name: getattr(outer.request, name)
                for name in ("user", "client", "api_key", "groups", "target", "labels")
            }
            fields |= {name: value for name, value in known.items() if not fields.get(name)}
        request = gate.read_request(policies, scope, method, path, receive, fields)
        return self._engine.begin(policies, route, request, outer, gate.header, scope)
