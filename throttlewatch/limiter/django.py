"""An entry for Django's `MIDDLEWARE`. Placed after `AuthenticationMiddleware`, it knows `request.user`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpResponse, RawPostDataException
from django.utils.module_loading import import_string

from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.web import routes
from throttlewatch.limiter.web.identity import Identity
from throttlewatch.limiter.web.wsgi import WsgiGate, headers_to_add


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """Django would log each refusal, and mail each 503 to the admins."""
    return not getattr(getattr(record, "request", None), "refused_by_throttlewatch", False)


def signed_in_user(request: Any) -> Identity | None:
    user = getattr(request, "user", None)
    return Identity(user=user.get_username()) if user is not None and user.is_authenticated else None


def _function(setting: str) -> Any:
    value = getattr(settings, setting, None)
    return import_string(value) if isinstance(value, str) else value


class RateLimitMiddleware:
    """Reads the settings `THROTTLEWATCH_LIMITER` (a `Limiter`, or a policy file's path) and `THROTTLEWATCH_IDENTIFY`.

    `THROTTLEWATCH_IDENTIFY` and `THROTTLEWATCH_ABSOLUTE` are functions, or their dotted paths. A view finds the
    limiter as `request.limiter`.
    """

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        limiter = getattr(settings, "THROTTLEWATCH_LIMITER", "limits.yaml")
        self.limiter = limiter if isinstance(limiter, Limiter) else Limiter.from_file(limiter)
        self._get_response = get_response
        logging.getLogger("django.request").addFilter(_is_no_refusal)
        self._identify = _function("THROTTLEWATCH_IDENTIFY") or signed_in_user
        self._gate = WsgiGate(self.limiter, routes.django_template, _function("THROTTLEWATCH_ABSOLUTE"))

    def __call__(self, request: Any) -> Any:
        request.limiter = self.limiter
        outcome = self._gate.admit(
            request.META, request.path_info, partial(_body_start, request), partial(self._identify, request)
        )
        if outcome is None:
            return self._get_response(request)
        if isinstance(outcome, Response):
            request.refused_by_throttlewatch = True
            return HttpResponse(outcome.body, status=outcome.status, headers=outcome.headers)
        admission, decision = outcome
        response = self._gate.serve(admission, decision, self._get_response, request)
        for name, value in headers_to_add(admission, response.items()):
            response[name] = value
        if decision.hold is not None:
            decision.hold.refund(response.status_code)
            if response.streaming:
                response.close = partial(_close_then, response.close, decision.release)
            else:
                decision.release()
        return response


def _close_then(close: Callable[[], None], release: Callable[[], None]) -> None:
    try:
        close()
    finally:
        release()


def _body_start(request: Any, most_bytes: int) -> bytes:
    """Django keeps a body that is read whole. One past its own size limit is over any cap."""
    try:
        return bytes(request.body[:most_bytes])
    except RawPostDataException:
        return b""
    except RequestDataTooBig:
        return bytes(most_bytes)
