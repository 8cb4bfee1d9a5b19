"""A login page behind the middleware, for real servers. `/login/ACCOUNT/PASSWORD` takes the password `right`."""

import os
from http import HTTPStatus

from throttlewatch.limiter import Limiter, WSGIRateLimitMiddleware

limiter = Limiter.from_file("limits.yaml")


def _login(environ, start_response):
    status, parts = 200, environ["PATH_INFO"].split("/")
    if parts[1] == "login":
        decision = limiter.hit("account", parts[2])
        status = decision.status if not decision else 200 if parts[3] == "right" else 401
        if status == 200:
            decision.refund()
    start_response(f"{status} {HTTPStatus(status).phrase}", [])
    return [b""]


_limited = WSGIRateLimitMiddleware(_login, limiter)


def wsgi(environ, start_response):
    """Each answer names its worker, the middleware's refusals too."""
    return _limited(environ, lambda status, headers, *_: start_response(status, [*headers, ("pid", str(os.getpid()))]))
