"""The login page, with what went wrong."""

import logging
import re
from urllib.parse import urlencode

from fastapi import Request, Response

from throttlewatch.dashboard.web import render
from throttlewatch.state import StateUnavailable

log = logging.getLogger("throttlewatch")

SSO_PATH = "/login/oidc"


class LoginPage:
    def __init__(self, sso_url: str) -> None:
        self.sso_url = sso_url

    def __call__(self, request: Request, page: str, status: int = 200, problem: str = "", notice: str = "") -> Response:
        sso = self.sso_url and f"{self.sso_url}?{urlencode({'next': page})}"
        return render(request, "login.html", None, status, next=page, problem=problem, notice=notice, sso=sso)

    def without_state(self, request: Request, page: str, error: StateUnavailable) -> Response:
        """The cause names hosts and paths, which are not for people who have yet to log in."""
        log.warning("a login failed: %s", error)
        problem = "This login needs the state database, which is unavailable or full. The server's log has the cause."
        return self(request, page, 503, problem)


def own_page(target: str) -> str:
    """Browsers read `//host` and `/\\host` as other sites."""
    return target if re.fullmatch(r"/(?![/\\])[^\x00-\x1f\x7f]*", target) else "/"
