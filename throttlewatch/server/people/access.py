"""Checks requests: a bearer token, or a session's cookie with its CSRF token."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from typing import ParamSpec, TypeVar

from fastapi import HTTPException, Request, Response

from throttlewatch.server.people.credentials import TOKEN_PREFIX
from throttlewatch.server.people.sessions import OUTAGE_PASS_SECONDS, REASON_KEPT, Grant, SessionEnded, Sessions
from throttlewatch.server.people.tokens import same
from throttlewatch.state import StateUnavailable
from throttlewatch.state.people_records import ROLES, Actor, AuditAction, AuditEntry, NamedToken, Role
from throttlewatch.state.tables import audit

log = logging.getLogger("throttlewatch")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_DURING_OUTAGE = (
    "The state database is unavailable, so sessions cannot be checked. "
    "To read pages meanwhile, use single sign-on or a shared token."
)


class CannotAuthenticate(StateUnavailable):
    """A named token or a session may have been revoked, and nothing can tell."""


def address_of(request: Request) -> str:
    return request.client.host if request.client else ""


def cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, so each port has its own."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"throttlewatch_{port[:5]}" if port.isascii() and port.isdigit() else "throttlewatch"


def pass_name(request: Request) -> str:
    return f"{cookie_name(request)}_outage"


def cookie_of(request: Request) -> str:
    return request.cookies.get(cookie_name(request), "")


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: float, path: str = "/") -> None:
    secure = request.url.scheme == "https"
    response.set_cookie(name, value, round(seconds), path=path, httponly=True, samesite="lax", secure=secure)


class Access:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        # Requests that wait for an unavailable state database must take no thread from ingest.
        self._threads = ThreadPoolExecutor(8, "access")
        self._logged_outage = ""
        self._ingest_tokens: tuple[datetime | None, dict[str, NamedToken]] = None, {}

    async def offload(
        self, function: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments, **options))

    def require(self, role: Role) -> Callable[[Request], Awaitable[Actor]]:
        """A FastAPI dependency that admits whoever may act as `role`. It leaves them in `request.state.actor` too."""

        async def check(request: Request) -> Actor:
            actor: Actor | None = getattr(request.state, "actor", None) or await self._authenticate(request)
            if actor is None:
                message = f"log in, or send a token with the role {role} as `Authorization: Bearer`"
                raise HTTPException(401, message, _CHALLENGE)
            if not actor.may(role):
                raise HTTPException(403, f"this needs the role {role}, and you have the role {actor.role}")
            request.state.actor = actor
            return actor

        return check

    async def identify(self, token: str, address: str = "") -> Actor | None:
        """The actor of a bare token. Only a named one needs the state database."""
        if (actor := self.sessions.shared_actor(token, address)) or not token.startswith(TOKEN_PREFIX):
            return actor
        named = await self._named_token(token)
        if named and not named.works(self.sessions.now()):
            raise HTTPException(401, f"this token {'was revoked' if named.revoked_at else 'has expired'}", _CHALLENGE)
        return named.actor(address) if named else None

    async def _named_token(self, secret: str) -> NamedToken | None:
        """Workers and proxies ask all the time, so an ingest or bouncer token is looked up once a second."""
        second = self.sessions.now().replace(microsecond=0)
        if second != self._ingest_tokens[0]:
            self._ingest_tokens = second, {}
        if not (named := (known := self._ingest_tokens[1]).get(secret)):
            with self._hiding_outage():
                named = await self.offload(self.sessions.named_token, secret)
            if named and named.role not in ROLES:
                known[secret] = named
        return named

    def record(self, actor: Actor, action: AuditAction, summary: str, *, alert: str = "", detail: str = "") -> None:
        """Add to the audit what is about to be done. It blocks, and what it cannot record must not be done."""
        with self.sessions.state.writing() as db:
            audit.add(db, AuditEntry(self.sessions.now(), actor, action, summary, alert=alert, detail=detail))

    async def record_query(self, actor: Actor, sql: str) -> None:
        if sql.strip():
            await self.offload(self.record, actor, "query", "ran a query", detail=sql)

    async def log_in(self, request: Request, response: Response, grant: Grant) -> None:
        """While the state cannot be read, the browser gets a pass in place of a session."""
        try:
            cookie = await self.offload(self.sessions.start, grant, cookie_of(request))
        except StateUnavailable:
            if await self.why_no_session(request) != _DURING_OUTAGE:  # It is only full, and a pass would not count.
                raise
            log.warning("%r logged in to read during an outage of the state, so the audit lacks it", grant.actor.name)
            outage_pass = self.sessions.outage_pass(grant.actor)
            set_cookie(request, response, pass_name(request), outage_pass, OUTAGE_PASS_SECONDS)
        else:
            # It outlives its session, so that the login page can say why that ended.
            set_cookie(request, response, cookie_name(request), cookie, (grant.lasts + REASON_KEPT).total_seconds())

    async def why_no_session(self, request: Request) -> str:
        """Empty for a browser that has one."""
        try:
            await self.offload(self.sessions.find, cookie_of(request))
        except SessionEnded as reason:
            return str(reason)
        except StateUnavailable:
            return _DURING_OUTAGE
        return ""

    def csrf_token(self, request: Request) -> str:
        """What a page sends as `X-CSRF-Token` with anything but a GET."""
        return hmac.new(cookie_of(request).encode(errors="replace"), b"csrf", "sha256").hexdigest()

    @contextmanager
    def _hiding_outage(self) -> Iterator[None]:
        """Its cause names hosts and paths, and anyone can send something that looks like a token or a cookie."""
        try:
            yield
        except StateUnavailable as error:
            if str(error) != self._logged_outage:
                self._logged_outage = str(error)
                log.warning("named tokens and sessions cannot be checked: %s", error)
            raise CannotAuthenticate(
                "the state database is unavailable, so you cannot be authenticated. The server's log has the cause"
            ) from None
        self._logged_outage = ""

    async def _authenticate(self, request: Request) -> Actor | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await self.identify(token.strip(), address_of(request))
        cookie, outage_pass = cookie_of(request), request.cookies.get(pass_name(request), "")
        if not cookie and not outage_pass:
            return None
        reads = request.method in ("GET", "HEAD")
        try:
            with self._hiding_outage():
                session = await self.offload(self.sessions.find, cookie)
        except SessionEnded as reason:
            raise HTTPException(401, str(reason), _CHALLENGE) from None
        except CannotAuthenticate:
            if reads and (holder := self.sessions.holder_of(outage_pass, address_of(request))):
                return holder
            raise
        if not (reads or same(request.headers.get("x-csrf-token", ""), self.csrf_token(request))):
            raise HTTPException(403, "the CSRF token is missing, or this page is older than your last login: reload it")
        return Actor(session.name, session.role, session.via, address_of(request))
