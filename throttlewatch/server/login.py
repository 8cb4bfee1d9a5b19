"""Trading a token for a cookie. Our own limiter slows guessing."""

import math
import re
from collections.abc import Callable
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from throttlewatch.dashboard.web import read_body, render
from throttlewatch.limiter import Limiter
from throttlewatch.limiter import Request as Attempt
from throttlewatch.server.access import Access

FAILURES_A_MINUTE = 10
_LONGEST_FORM_BYTES = 128 * 1024


def router(access: Access, clock: Callable[[], float]) -> APIRouter:
    routes = APIRouter()
    policy = {"limit": f"{FAILURES_A_MINUTE}/minute", "key": "ip", "count": "failures"}
    limiter = Limiter({"service": "throttlewatch", "policies": {"login": policy}}, clock=clock)

    @routes.get("/login")
    def form(request: Request, next: str = "/") -> Response:
        return render(request, "login.html", None, next=_own_page(next), problem="")

    @routes.post("/login")
    async def log_in(request: Request) -> Response:
        fields = dict(parse_qsl((await read_body(request, _LONGEST_FORM_BYTES)).decode(errors="replace")))
        page = _own_page(fields.get("next", "/"))

        def refuse(status: int, problem: str) -> Response:
            return render(request, "login.html", None, status, next=page, problem=problem)

        if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
            return refuse(403, "Another site sent this form. Log in from here.")
        attempt = limiter.check(Attempt(method="POST", path="/login", ip=request.client.host if request.client else ""))
        if not attempt:
            wait = math.ceil(attempt.retry_after)
            response = refuse(429, f"Too many wrong tokens. Try again in {wait} s.")
            response.headers["Retry-After"] = str(wait)
            return response
        role = access.role_of(fields.get("token", "").strip())
        if role is None or role == "ingest":
            return refuse(401, "That is neither the viewer token nor the admin token.")
        attempt.refund()
        response = RedirectResponse(page, 303)
        access.log_in(request, response, role)
        return response

    return routes


def _own_page(target: str) -> str:
    """Browsers read `//host` and `/\\host` as other sites."""
    return target if re.fullmatch(r"/(?![/\\])[^\x00-\x1f\x7f]*", target) else "/"
