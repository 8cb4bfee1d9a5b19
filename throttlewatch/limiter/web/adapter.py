"""The one sequence from an HTTP request to a verdict. It does no I/O of its own: an adapter does that for it."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import partial
from operator import itemgetter
from types import CoroutineType
from typing import Any, Literal

from msgspec.structs import replace

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.headers import cors_headers
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies, Templates
from throttlewatch.limiter.request import Request
from throttlewatch.limiter.web import identity, routes
from throttlewatch.limiter.web.limits_endpoint import Absolute, claims_to_show, limits_response

log = logging.getLogger("throttlewatch.limiter")

HEADER_NAME = itemgetter(0)

_CALLER = ("user", "client", "api_key", "groups", "target", "labels", "plan", "limits", "is_unidentified")
_LONGEST_WAIT_SECONDS = 10**9

Fields = dict[str, Any]
"""Those of a `Request`, as far as they are known."""


class Adapter(ABC):
    """How one interface gives a request's facts. Subclass it, call `admit`, and send what that says.

    Of a request, `raw` is what headers are read from, `subject` what `identify` takes, and `connection` what the body
    is read from. An adapter that `blocks` its thread runs the coroutines here with `run_blocking`.
    """

    blocks: bool

    def __init__(
        self, app: object, limiter: Limiter, identify: Callable[[Any], Any] | None, absolute: Absolute | None
    ) -> None:
        self._app, self.engine, self._identify, self._absolute = app, limiter.engine, identify, absolute
        self.engine.misconfigurations.identifies |= identify is not None
        self._templates: Templates | Literal[False] | None = False
        self.only: str | None = None
        """The one policy to apply, whatever its path and methods."""
        self._header = self.header
        self._said: set[str] = set()

    @abstractmethod
    def header(self, raw: Any, name: str, /) -> str:
        """By its lower-case name. Empty if absent, and joined by commas if repeated."""

    @abstractmethod
    def query(self, raw: Any) -> str: ...

    @abstractmethod
    async def read_body(self, connection: Any, most_bytes: int) -> bytes:
        """The body's start, which the application must still be able to read."""

    @abstractmethod
    def socket_peer(self, raw: Any, connection: Any) -> str | None:
        """Only it can vouch for identity headers. The server may have replaced the request's own peer."""

    def read_templates(self, raw: Any) -> Templates | None:
        """Called at the first request, when the routes are all there. None if it sees no application's responses."""
        return routes.wsgi_templates(self._app)

    def add_user(self, raw: Any, fields: Fields) -> None:  # noqa: B027
        """Whom the framework or the server has signed in."""

    def restore_proxy(self, policies: Policies, request: Request, raw: Any, connection: Any) -> Request:
        """Undo what the server has made of a listed proxy's address."""
        return request

    def route_for_anonymous(self, policies: Policies, route: MatchedRoute, raw: Any, path: str) -> MatchedRoute:
        """A framework that has yet to learn who is calling can leave some policies for later."""
        return route

    def decide(self, admission: Admission, connection: Any) -> Awaitable[Decision]:
        """For an adapter that does not block."""
        return self.engine.adecide(admission)

    async def admit(
        self, raw: Any, method: str, path: str, peer: str | None, subject: Any, connection: Any, outer: Admission | None
    ) -> Admission | None:
        """The verdict, with each policy's result in `claims`; or None for a request that is excluded.

        If it has a `response`, send that in the application's place. With `outer`, the policies that it was not put
        to are applied as part of the same request.
        """
        verdict = self.verdict(raw, method, path, peer, subject, connection, outer)
        return await verdict if type(verdict) is CoroutineType else verdict  # type: ignore[no-any-return]

    def verdict(
        self,
        raw: Any,
        method: str,
        path: str,
        peer: str | None,
        subject: Any,
        connection: Any,
        outer: Admission | None,
        known: tuple[Policies, MatchedRoute, Fields] | None = None,
    ) -> Any:
        """What `admit` gives; or, if a step may wait, a coroutine that goes on from there. Most requests need none."""
        engine, header = self.engine, self._header
        if known is not None:
            policies, route, fields = known
        else:
            policies, fields = engine.policies, {}
            if (templates := self._templates) is False:
                templates = self._templates = self.read_templates(raw)
            if self.only is None:
                route = policies.route(method, path, templates)
            else:
                route = policies.match_route(method, path, templates, self.only)
            if route.excluded and not route.shows_limits:
                return None
            # Of what names the caller, the framework wins over headers, and `identify` over both.
            reading: Awaitable[None] | None = None
            if route.detailed:
                reading = self._add_stated(policies, route, raw, subject, connection, fields)
            elif policies.needs_caller:
                self.add_user(raw, fields)
                reading = None if self._identify is None else self._add_identity(subject, fields)
            if reading is not None:
                return self._resume(
                    reading, raw, method, path, peer, subject, connection, outer, (policies, route, fields)
                )
        if self.only is not None and outer is not None:
            fields |= {name: getattr(outer.request, name) for name in _CALLER if not fields.get(name)}
            if not isinstance(outer.request.cost, int):
                fields.setdefault("cost", outer.request.cost)
        if method == "OPTIONS" and header(raw, "access-control-request-method") and header(raw, "origin"):
            fields["preflight"] = not header(raw, "transfer-encoding") and not self._declared_length(raw)
        if policies.behind_proxies:
            request = Request(method, path, peer, forwarded_for=header(raw, policies.proxies.header), **fields)
            request = self.restore_proxy(policies, request, raw, connection)
        else:
            user = fields.pop("user", None)  # Most have no other, and a keyword takes twice as long.
            request = Request(method, path, peer, user, **fields) if fields else Request(method, path, peer, user)

        if route.shows_limits:
            return self._show_limits(policies, route, request, outer, raw, connection)
        if route.matches and not request.user and outer is None:
            route = self.route_for_anonymous(policies, route, raw, path)
        admission = engine.begin(policies, route, request, outer, header, raw)
        if admission is None or ((made := admission.decision) is not None and made.allowed and self.only is None):
            return admission
        return self._conclude(policies, admission, connection)

    async def _resume(self, reading: Awaitable[None], *given: Any) -> Admission | None:
        await reading
        verdict = self.verdict(*given)
        return await verdict if type(verdict) is CoroutineType else verdict  # type: ignore[no-any-return]

    async def _conclude(self, policies: Policies, admission: Admission, connection: Any) -> Admission:
        engine = self.engine
        if (decision := admission.decision) is None:
            decision = engine.decide(admission) if self.blocks else await self.decide(admission, connection)
        if self.only is not None:
            decision.is_named = True
        if admission.outer is not None:
            for giving_back in engine.add_inner(admission.outer, admission, decision):
                if not self.blocks:
                    await giving_back
        if not decision.allowed:
            admission.response = response = decision.response()
            response.headers.update(cors_headers(self.header(admission.raw, "origin"), policies.config.cors_origins))
            response.headers["content-length"] = str(len(response.body))
        return admission

    async def observe(self, admission: Admission, status: int, retry_after: str, subject: Any) -> None:
        """Record that the application has refused a request. By now it may have learnt who is calling."""
        if admission.observed_as and not admission.refused:
            fields: Fields = {}
            if not admission.request.user:
                await self._add_caller(admission.raw, subject, fields)
            admission.request = replace(admission.request, **fields)
            wait_us = _wait_us(retry_after, self.engine.clock())
            self.engine.recorder.record_other(admission, admission.observed_as, status, wait_us)

    def say_once(self, message: str, with_traceback: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, exc_info=with_traceback)

    async def _add_stated(
        self, policies: Policies, route: MatchedRoute, raw: Any, subject: Any, connection: Any, fields: Fields
    ) -> None:
        """What the request's query, headers and body say, and then who is calling."""
        config, header = policies.config.identity, partial(self.header, raw)
        fields["query"], fields["api_key"] = self.query(raw), identity.api_key(config, header)
        wants_form = route.wants_client and "form" in config.client_from and identity.has_small_form(header)
        needed = identity.MAX_FORM_BYTES + 1 if wants_form else 0  # One byte past a cap shows that it is over.
        if route.max_body is not None and self._declared_length(raw) is None:
            needed = max(needed, route.max_body + 1)
        body = await self.read_body(connection, needed) if needed else b""
        if route.max_body is not None:
            fields["body_size"] = self._declared_length(raw) or len(body)
        if config.client_from and (route.wants_client or route.shows_limits):
            form = body if wants_form and len(body) <= identity.MAX_FORM_BYTES else b""
            fields["client"] = identity.stated_client(config, header, fields["query"], form)
        if config.proxy_headers and policies.proxies.trusts(policies.addresses[self.socket_peer(raw, connection)]):
            fields |= identity.from_proxy(config, header)
        if policies.needs_caller:
            await self._add_caller(raw, subject, fields)

    async def _add_caller(self, raw: Any, subject: Any, fields: Fields) -> None:
        self.add_user(raw, fields)
        if self._identify is not None and (pending := self._add_identity(subject, fields)) is not None:
            await pending

    def _declared_length(self, raw: Any) -> int | None:
        is_chunked = self.header(raw, "transfer-encoding")
        return None if is_chunked else identity.body_length(self.header(raw, "content-length"))

    def _add_identity(self, subject: Any, fields: Fields) -> Awaitable[None] | None:
        identify: Any = self._identify
        try:
            found = identify(subject)
            if not self.blocks and type(found) is not identity.Identity and hasattr(found, "__await__"):
                return self._await_identity(found, fields)
            identity.add_identity(found, fields)
        except Exception as error:
            self._identify_failed(error, fields)
        return None

    async def _await_identity(self, found: Awaitable[identity.Identified], fields: Fields) -> None:
        try:
            identity.add_identity(await found, fields)
        except Exception as error:
            self._identify_failed(error, fields)

    def _identify_failed(self, error: Exception, fields: Fields) -> None:
        fields["is_unidentified"] = True
        self.say_once("`identify` failed. Such requests have each policy's own `limit`, by address if need be.", True)
        self.engine.misconfigurations.note_identify_failure(error)

    async def _show_limits(
        self,
        policies: Policies,
        route: MatchedRoute,
        request: Request,
        outer: Admission | None,
        raw: Any,
        connection: Any,
    ) -> Admission | None:
        address = policies.address(request)
        overrides = policies.in_force(self.engine.overrides.find(request, address), address, self.engine.clock())
        is_exempt = route.excluded or policies.excludes(request, address)
        if not is_exempt and any(entry.action == "block" for entry in overrides):
            return await self._conclude(
                policies, self.engine.begin(policies, route, request, outer, self.header, raw), connection
            )
        claims = claims_to_show(policies, request, address, overrides)
        if type(taken := self.engine.store.take(claims, False, self.blocks)) is not bool:
            await taken
        absolute = self._absolute(replace(request, ip=address.text)) if self._absolute else None
        response = limits_response(claims, self.engine.clock(), absolute)
        return Admission(request, address, route.endpoint, claims, response=response)


def _wait_us(retry_after: str, now: float) -> int:
    """`Retry-After` is seconds or a date. 0 if it is neither."""
    try:
        if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", retry_after):
            seconds = float(retry_after)
        else:
            date = parsedate_to_datetime(retry_after)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except (ValueError, OverflowError):
        return 0
    return round(min(max(seconds, 0), _LONGEST_WAIT_SECONDS) * 1e6)
