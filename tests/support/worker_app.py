"""A small application for real servers, as `wsgi` and `asgi`. It reads `limits.yaml` from the working directory.

| Path | What it does |
|---|---|
| `/pid` | Answers with its process id |
| `/hit/POLICY/KEY` | Charges the key. If admitted, it adds a line to `admitted`, and may then kill its own process. |
| `/hold/POLICY/KEY` | Takes a slot, and keeps it |
| `/login/ACCOUNT/PASSWORD` | Counts failures under the policy `account`. The password is `right`. |
"""

import os
import signal
from http import HTTPStatus

from throttlewatch.limiter import Limiter

limiter = Limiter.from_file("limits.yaml")
admitted = os.open("admitted", os.O_CREAT | os.O_APPEND | os.O_WRONLY)
DIE_EVERY = int(os.environ.get("DIE_EVERY", "0"))


def claim(path):
    _, verb, *names = path.split("/")
    return None if verb == "pid" else ("account", names[0]) if verb == "login" else names


def status_of(path, decision):
    if decision is not None and not decision:
        return decision.status
    if path.startswith("/login/"):
        if not path.endswith("/right"):
            return 401
        decision.refund()
    elif path.startswith("/hit/"):
        os.write(admitted, b"%d %d\n" % (decision.remaining, os.getpid()))
        if DIE_EVERY and decision.remaining % DIE_EVERY == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    return 200


def wsgi(environ, start_response):
    asked = claim(path := environ["PATH_INFO"])
    status, body = status_of(path, asked and limiter.hit(*asked)), b"%d" % os.getpid()
    start_response(f"{status} {HTTPStatus(status).phrase}", [("content-length", str(len(body)))])
    return [body]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        asked = claim(path := scope["path"])
        status = status_of(path, asked and await limiter.ahit(*asked))
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": b"%d" % os.getpid()})
