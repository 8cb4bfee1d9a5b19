"""Each sign-in has its own cookie, so that several tabs can be at the provider at once."""

import asyncio
import base64
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TypeVar
from urllib.parse import parse_qsl, urlencode

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch import deadlines
from throttlewatch.events import clip
from throttlewatch.ingest.bodies import read_body
from throttlewatch.server.people.access import Access, address_of, set_cookie
from throttlewatch.server.people.login_page import SSO_PATH, LoginPage, own_page
from throttlewatch.server.people.sessions import Grant
from throttlewatch.server.people.settings import Oidc
from throttlewatch.server.people.sso.calls import ProviderRefusal, SignInFailed
from throttlewatch.server.people.sso.claims import OidcUser
from throttlewatch.server.people.sso.provider import Challenge, Provider
from throttlewatch.state import StateUnavailable
from throttlewatch.state.people_records import ROLES, Actor
from throttlewatch.text import printable

log = logging.getLogger("throttlewatch")

Result = TypeVar("Result")

_DEADLINE_SECONDS = 10
_SIGN_IN_SECONDS = 600
_LONGEST_PAGE_IN_COOKIE = 2000  # Browsers drop a cookie of over 4 KB.
_LONGEST_ANSWER_BYTES = 16 * 1024


def router(access: Access, settings: Oidc, login_page: LoginPage) -> APIRouter:
    routes, provider = APIRouter(prefix=SSO_PATH), Provider(settings, f"{login_page.sso_url}/callback")
    threads = ThreadPoolExecutor(4, "oidc")  # Anyone can call these routes, and the provider may be slow.

    async def exchange(steps: Callable[[], Result]) -> Result:
        """The wait for a thread counts towards the deadline."""
        deadline = time.monotonic() + _DEADLINE_SECONDS
        deadlines.watch_new_connections()
        try:
            return await asyncio.wrap_future(
                threads.submit(lambda: deadlines.within(deadline - time.monotonic(), steps))
            )
        except TimeoutError:
            raise SignInFailed(f"{settings.issuer} did not finish within {_DEADLINE_SECONDS:g} s") from None

    def failed(request: Request, page: str, error: SignInFailed) -> Response:
        log.warning("single sign-on failed: %s", printable(str(error)))
        status = 401 if isinstance(error, ProviderRefusal) and error.code == "access_denied" else 502
        return login_page(request, page, status, f"Single sign-on failed: {error}.")

    @routes.get("")
    async def begin(request: Request, next: str = "/") -> Response:
        page = own_page(next)
        kept = page if len(msgspec.json.encode(page)) <= _LONGEST_PAGE_IN_COOKIE else "/"
        try:
            return _to_provider(request, *await exchange(lambda: provider.begin(kept)))
        except SignInFailed as error:
            return failed(request, page, error)

    @routes.post("/callback")
    async def take_form_post(request: Request) -> Response:
        """A browser sends our cookies with another site's GET, and not with its POST."""
        fields = parse_qsl((await read_body(request, _LONGEST_ANSWER_BYTES)).decode(errors="replace"))
        return RedirectResponse(f"{SSO_PATH}/callback?{urlencode(fields)}", 303)

    @routes.get("/callback")
    async def finish(
        request: Request, state: str = "", code: str = "", error: str = "", error_description: str = ""
    ) -> Response:
        if not (challenge := _challenge_of(request, state)):
            if re.fullmatch(r"[a-z_]{1,40}", error):  # Anyone can make a link with this in it, so only a code is shown.
                return login_page(request, "/", 401, f"The provider did not sign you in. It answered: {error}.")
            return login_page(request, "/", 400, "This sign-in took too long, or began in another browser. Try again.")
        page = own_page(challenge.page)
        try:
            if error:
                refusal = ProviderRefusal(error, error_description)
                response = _to_provider(request, *await exchange(lambda: provider.begin_again(challenge, refusal)))
            else:
                response = await admit(request, page, await exchange(lambda: provider.finish(code, challenge)))
        except SignInFailed as failure:
            response = failed(request, page, failure)
        except StateUnavailable as failure:
            response = login_page.without_state(request, page, failure)
        response.delete_cookie(f"sign_in_{state}", SSO_PATH)
        return response

    async def admit(request: Request, page: str, user: OidcUser) -> Response:
        """With the highest role that one of their groups gives."""
        for role in reversed(ROLES):
            if group := next((group for group in settings.groups_of(role) if group in user.groups), None):
                actor, response = Actor(user.name, role, "sso", address_of(request)), RedirectResponse(page, 303)
                lasts, detail = timedelta(milliseconds=settings.session_lasts), f"group {group}, subject {user.subject}"
                await access.log_in(request, response, Grant(actor, group, lasts, detail))
                return response
        groups = clip(", ".join(user.groups), 1000)
        cause = user.why_no_groups or f"none of the groups {groups} has a role. An admin can set `oidc.roles`"
        actor = Actor(user.name, None, "sso", address_of(request))
        await access.offload(access.record, actor, "login-refused", "signed in, and was refused", detail=cause)
        return login_page(request, page, 403, f"You are {user.name}, but {cause}.")

    return routes


def _to_provider(request: Request, url: str, challenge: Challenge) -> Response:
    response, value = RedirectResponse(url, 303), base64.urlsafe_b64encode(msgspec.json.encode(challenge)).decode()
    set_cookie(request, response, f"sign_in_{challenge.state}", value, _SIGN_IN_SECONDS, SSO_PATH)
    return response


def _challenge_of(request: Request, state: str) -> Challenge | None:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(request.cookies[f"sign_in_{state}"]), type=Challenge)
    except (KeyError, ValueError):
        return None
