"""A FastAPI dependency that puts one route under one policy."""

from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response

from throttlewatch.limiter.core import Limiter, UnknownPolicy
from throttlewatch.limiter.model import Decision, Visit
from throttlewatch.limiter.policies.matching import Templates
from throttlewatch.limiter.policies.schema import ConfigError
from throttlewatch.limiter.web import responses, routes
from throttlewatch.limiter.web.asgi import AsgiGate, Identify, route_path


class _Refused(HTTPException):
    def __init__(self, response: responses.Response) -> None:
        retry_after = response.headers.get("retry-after")
        super().__init__(response.status, "Quota exceeded", {"retry-after": retry_after} if retry_after else None)
        self.response = response


async def _answer(_connection: HTTPConnection, refused: _Refused) -> Response:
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
        prepared = await self._prepare(connection)
        if prepared is None:
            yield Decision(True)
            return
        visit, may_queue = prepared
        decision = await self._engine.adecide(visit, may_queue)
        if not decision.allowed:
            # The application has no handler of ours, so lend it one that keeps the problem body as it is.
            handlers, _ = connection.scope.get("starlette.exception_handlers", ({}, {}))
            handlers.setdefault(_Refused, _answer)
            raise _Refused(self._gate.refusal(decision, connection.scope))
        whole = visit.outer or visit
        if whole is not visit:
            whole.claims = [*whole.claims, *visit.claims]
        if whole.headers:
            responses.limit_headers(visit.claims, whole.headers)
        else:
            response.headers.update(dict(responses.text_headers(whole.claims)))
        # With no middleware, the route's other dependencies and its handler's checks join this visit.
        token = self._engine.visit.set(whole if isinstance(connection, HTTPRequest) else None)
        try:
            with decision:
                yield decision
        finally:
            visit.finished = True
            self._engine.visit.reset(token)

    async def _prepare(self, connection: HTTPConnection) -> tuple[Visit, bool] | None:
        """The request's claim, and whether it may have to queue. None for a request that is excluded."""
        scope, gate, rules = connection.scope, self._gate, self._engine.rules
        if self._policy not in rules.policies:
            raise UnknownPolicy(self._policy, rules.policies)
        outer = self._engine.visit.get()
        if outer is None and self._templates is None:
            self._templates = routes.asgi_templates(scope.get("router"))
        method, path = scope.get("method", "GET"), route_path(scope, "app_root_path")
        plan = rules.make_plan(method, path, self._templates, only=self._policy)
        if plan.excluded:
            return None
        receive = connection.receive if isinstance(connection, HTTPRequest) else None
        fields = await gate.fields(rules, plan, scope, receive, b"")
        if isinstance(connection, HTTPRequest) and not fields.get("client") and gate.wants_form(rules, plan, scope):
            client = (await connection.form()).get(rules.config.identity.client_parameter)
            fields["client"] = str(client or "").strip() or None
        if outer is not None:
            known = {name: getattr(outer.request, name) for name in ("user", "client", "api_key", "groups", "target")}
            fields |= {name: value for name, value in known.items() if not fields.get(name)}
        visit = gate.visit(rules, plan, scope, method, path, gate.peer(rules, scope, receive), fields)
        if visit is None:
            return None
        if outer is not None:
            visit.join(outer)
        return visit, plan.queues
