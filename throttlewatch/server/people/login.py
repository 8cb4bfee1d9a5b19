"""Logging in and out. Our own limiter slows guessing."""

import asyncio
import base64
import logging
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from urllib.parse import parse_qsl, urlencode

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.dashboard.web import render
from throttlewatch.events import clip
from throttlewatch.ingest.bodies import read_body
from throttlewatch.limiter import Limiter
from throttlewatch.limiter import Request as LimitedRequest
from throttlewatch.server.people.access import Access, address_of, cookie_name, cookie_of, pass_name, set_cookie
from throttlewatch.server.people.credentials import LINK_MINUTES, LINK_PREFIX
from throttlewatch.server.people.oidc import Challenge, Provider, SignInFailed
from throttlewatch.server.people.sessions import Grant
from throttlewatch.server.people.settings import Oidc
from throttlewatch.state import StateUnavailable
from throttlewatch.state.people_records import Actor

log = logging.getLogger("throttlewatch")

FAILURES_A_MINUTE = 10
SSO_PATH = "/login/oidc"
_LONGEST_FORM_BYTES = 128 * 1024
_SIGN_IN_SECONDS = 600
_LONGEST_PAGE_IN_COOKIE = 2000  # Browsers drop a cookie of over 4 KB.


class LoginPage:
    def __init__(self, sso_url: str) -> None:
        self._sso_url = sso_url

    def __call__(self, request: Request, page: str, status: int = 200, problem: str = "", notice: str = "") -> Response:
        sso = self._sso_url and f"{self._sso_url}?{urlencode({'next': page})}"
        return render(request, "login.html", None, status, next=page, problem=problem, notice=notice, sso=sso)


def router(access: Access, oidc: Oidc | None, public_url: str, clock: Callable[[], float]) -> APIRouter:
    routes, sessions = APIRouter(), access.sessions
    policy = {"limit": f"{FAILURES_A_MINUTE}/minute", "key": "ip", "count": "failures"}
    limiter = Limiter({"service": "throttlewatch", "store": "memory", "policies": {"login": policy}}, clock=clock)
    # A sign-in must begin on the host where it will end, or its cookie would not come back.
    sso_url = public_url.rstrip("/") + SSO_PATH if oidc else ""
    login_page = LoginPage(sso_url)
    if oidc:
        routes.include_router(_sso_router(access, Provider(oidc, f"{sso_url}/callback"), login_page))

    @routes.get("/login")
    async def form(request: Request, next: str = "/") -> Response:
        return login_page(
            request, _own_page(next), notice=await access.why_no_session(request) if cookie_of(request) else ""
        )

    @routes.post("/login")
    async def log_in(request: Request) -> Response:
        fields = dict(parse_qsl((await read_body(request, _LONGEST_FORM_BYTES)).decode(errors="replace")))
        page, secret, address = _own_page(fields.get("next", "/")), fields.get("token", "").strip(), address_of(request)
        if _is_from_elsewhere(request):
            return login_page(request, page, 403, "Another site sent this form. Log in from here.")
        if not (attempt := limiter.check(LimitedRequest(method="POST", path="/login", ip=address))):
            wait = math.ceil(attempt.retry_after)
            refusal = login_page(request, page, 429, f"Too many wrong tokens. Try again in {wait} s.")
            refusal.headers["Retry-After"] = str(wait)
            return refusal
        response = RedirectResponse(page, 303)
        try:
            if grant := await access.offload(sessions.grant_for, secret, address):
                attempt.refund()
                await access.log_in(request, response, grant)
                return response
            if secret.startswith(LINK_PREFIX) and not await access.why_no_session(request):
                return response  # The link was clicked twice.
            nobody = Actor("someone", None, "unverified", address)
            await access.offload(access.record, nobody, "login-refused", "tried a token or link that does not work")
        except StateUnavailable as error:
            return _cannot_log_in(login_page, request, page, error)
        if secret.startswith(LINK_PREFIX):
            problem = f"A link works once, for {LINK_MINUTES} minutes. `throttlewatch login` prints a new one."
            return login_page(request, page, 401, problem)
        return login_page(request, page, 401, "That token does not open the dashboard. It may have been revoked.")

    @routes.post("/logout")
    async def log_out(request: Request) -> Response:
        """Ends whichever session the browser has now. It takes no CSRF token, which in an older tab is stale."""
        if _is_from_elsewhere(request):
            raise HTTPException(403, "another site sent this form")
        try:
            await access.offload(sessions.log_out, cookie_of(request), address_of(request))
        except StateUnavailable:
            problem = "This browser is logged out, but the server could not end the session. An admin can, later."
            response = login_page(request, "/", 503, problem)
            response.delete_cookie(cookie_name(request), httponly=True)
        else:
            response = RedirectResponse("/login", 303)
        if pass_name(request) in request.cookies:
            response.delete_cookie(pass_name(request), httponly=True)
        return response

    return routes


def _sso_router(access: Access, provider: Provider, login_page: LoginPage) -> APIRouter:
    """Each sign-in has its own cookie, so that several tabs can be at the provider at once."""
    routes = APIRouter(prefix=SSO_PATH)
    threads = ThreadPoolExecutor(4, "oidc")  # Anyone can call these routes, and the provider may be slow.

    def failed(request: Request, page: str, error: SignInFailed) -> Response:
        log.warning("single sign-on failed: %s", error)
        return login_page(request, page, 502, f"Single sign-on failed: {error}.")

    @routes.get("")
    async def begin(request: Request, next: str = "/") -> Response:
        page = _own_page(next)
        kept = page if len(msgspec.json.encode(page)) <= _LONGEST_PAGE_IN_COOKIE else "/"
        try:
            url, challenge = await asyncio.wrap_future(threads.submit(provider.begin, kept))
        except SignInFailed as error:
            return failed(request, page, error)
        response = RedirectResponse(url, 303)
        value = base64.urlsafe_b64encode(msgspec.json.encode(challenge)).decode()
        set_cookie(request, response, f"sign_in_{challenge.state}", value, _SIGN_IN_SECONDS, SSO_PATH)
        return response

    @routes.get("/callback")
    async def finish(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
        challenge = None
        with suppress(KeyError, ValueError):
            challenge = msgspec.json.decode(
                base64.urlsafe_b64decode(request.cookies[f"sign_in_{state}"]), type=Challenge
            )
        if error:  # Anyone can make a link with this in it, so only a code is shown.
            cause = error if re.fullmatch(r"[a-z_]{1,40}", error) else "an error"
            page = _own_page(challenge.page) if challenge else "/"
            return login_page(request, page, 401, f"The provider did not sign you in. It answered: {cause}.")
        if not challenge:
            return login_page(request, "/", 400, "This sign-in took too long, or began in another browser. Try again.")
        page = _own_page(challenge.page)
        try:
            response = await admit(request, page, code, challenge)
        except SignInFailed as failure:
            response = failed(request, page, failure)
        except StateUnavailable as failure:
            response = _cannot_log_in(login_page, request, page, failure)
        response.delete_cookie(f"sign_in_{state}", SSO_PATH)
        return response

    async def admit(request: Request, page: str, code: str, challenge: Challenge) -> Response:
        identity = await asyncio.wrap_future(threads.submit(provider.finish, code, challenge))
        if not (granted := provider.grant(identity.groups)):
            groups = clip(", ".join(identity.groups), 1000)
            cause = f"none of the groups {groups} has a role" if groups else "the provider sent no groups"
            actor = Actor(identity.name, None, "sso", address_of(request))
            await access.offload(access.record, actor, "login-refused", "signed in, and was refused", detail=cause)
            problem = f"You are {identity.name}, but {cause}. An admin can set `oidc.roles` or `oidc.groups_claim`."
            return login_page(request, page, 403, problem)
        role, group = granted
        actor, lasts = Actor(identity.name, role, "sso", address_of(request)), provider.settings.session_lasts
        detail = f"group {group}, subject {identity.subject}"
        response = RedirectResponse(page, 303)
        await access.log_in(request, response, Grant(actor, group, timedelta(milliseconds=lasts), detail))
        return response

    return routes


def _cannot_log_in(login_page: LoginPage, request: Request, page: str, error: StateUnavailable) -> Response:
    """The cause names hosts and paths, which are not for people who have yet to log in."""
    log.warning("a login failed: %s", error)
    problem = "This login needs the state database, which is unavailable or full. The server's log has the cause."
    return login_page(request, page, 503, problem)


def _is_from_elsewhere(request: Request) -> bool:
    return request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none")


def _own_page(target: str) -> str:
    """Browsers read `//host` and `/\\host` as other sites."""
    return target if re.fullmatch(r"/(?![/\\])[^\x00-\x1f\x7f]*", target) else "/"
