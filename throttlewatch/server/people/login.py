"""Logging in and out. Our own limiter slows guessing."""

import math
from collections.abc import Callable
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.ingest.bodies import read_body
from throttlewatch.limiter import Limiter
from throttlewatch.limiter import Request as LimitedRequest
from throttlewatch.server.people.access import Access, address_of, cookie_name, cookie_of, pass_name
from throttlewatch.server.people.credentials import LINK_MINUTES, LINK_PREFIX
from throttlewatch.server.people.login_page import SSO_PATH, LoginPage, own_page
from throttlewatch.server.people.settings import Oidc
from throttlewatch.state import StateUnavailable
from throttlewatch.state.people_records import Actor

FAILURES_A_MINUTE = 10
_LONGEST_FORM_BYTES = 128 * 1024


def router(access: Access, oidc: Oidc | None, public_url: str, clock: Callable[[], float]) -> APIRouter:
    routes, sessions = APIRouter(), access.sessions
    policy = {"limit": f"{FAILURES_A_MINUTE}/minute", "key": "ip", "count": "failures"}
    limiter = Limiter({"service": "throttlewatch", "store": "memory", "policies": {"login": policy}}, clock=clock)
    # A sign-in must begin on the host where it will end, or its cookie would not come back.
    login_page = LoginPage(public_url.rstrip("/") + SSO_PATH if oidc else "")
    if oidc:
        from throttlewatch.server.people.sso import routes as sso  # Its libraries are slow to import.

        routes.include_router(sso.router(access, oidc, login_page))

    @routes.get("/login")
    async def form(request: Request, next: str = "/") -> Response:
        return login_page(
            request, own_page(next), notice=await access.why_no_session(request) if cookie_of(request) else ""
        )

    @routes.post("/login")
    async def log_in(request: Request) -> Response:
        fields = dict(parse_qsl((await read_body(request, _LONGEST_FORM_BYTES)).decode(errors="replace")))
        page, secret, address = own_page(fields.get("next", "/")), fields.get("token", "").strip(), address_of(request)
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
            return login_page.without_state(request, page, error)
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


def _is_from_elsewhere(request: Request) -> bool:
    return request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none")
