"""What the Django middleware and the throttle class of Django REST framework share."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpResponse, RawPostDataException
from django.utils.module_loading import import_string

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.headers import EXPOSE_HEADERS, TEXT
from throttlewatch.limiter.policies.matching import Templates
from throttlewatch.limiter.web import routes
from throttlewatch.limiter.web.identity import Identity
from throttlewatch.limiter.web.wsgi import WsgiAdapter

# Keys of `request.META`, which Django's request shares with the one that Django REST framework wraps around it.
AWAITS_THROTTLE = "throttlewatch.awaits_throttle"
_REFUSED = "throttlewatch.refused"


def limiter_setting() -> Limiter | str | Path:
    return getattr(settings, "THROTTLEWATCH_LIMITER", "limits.yaml")


def as_limiter(setting: Limiter | str | Path) -> Limiter:
    return setting if isinstance(setting, Limiter) else Limiter.from_file(setting)


class DjangoAdapter(WsgiAdapter):
    def __init__(self, limiter: Limiter) -> None:
        super().__init__(None, limiter, None, _function("THROTTLEWATCH_ABSOLUTE"))
        self._identify = _function("THROTTLEWATCH_IDENTIFY") or _signed_in_user
        limiter.engine.misconfigurations.identifies |= not _runs_before_authentication()
        logging.getLogger("django.request").addFilter(_is_no_refusal)

    def read_templates(self, raw: Any) -> Templates:
        return routes.django_templates()

    async def read_body(self, connection: Any, most_bytes: int) -> bytes:
        """Django keeps a body that is read whole. One past its own size limit is over any cap."""
        try:
            return bytes(connection.body[:most_bytes])
        except RawPostDataException:
            return b""
        except RequestDataTooBig:
            return bytes(most_bytes)

    def respond(self, request: Any, response: Response) -> Any:
        request.META[_REFUSED] = True
        return HttpResponse(response.body, status=response.status, headers=response.headers)

    def finish(self, request: Any, admission: Admission, response: Any) -> Any:
        """Add the headers, unless an outer admission will, and give back what the request holds."""
        status = response.status_code
        # django-ratelimit marks the request, and by default answers 403.
        if status == 429 or (status == 403 and getattr(request, "limited", None) is True):
            self.observe_blocking(admission, status, response.items(), request)
        if admission.outer is None and (admission.claims or admission.inner):
            headers = response.headers
            for name, value in admission.headers(TEXT, headers):
                headers[name] = f"{headers[name]}, {value}" if name == EXPOSE_HEADERS and name in headers else value
        if (hold := admission.decision.hold) is not None:  # type: ignore[union-attr]
            hold.refund(status)
            if response.streaming:
                response.close = partial(_close_then, response.close, hold.release)
            else:
                hold.release()
        return response


def _function(setting: str) -> Any:
    value = getattr(settings, setting, None)
    return import_string(value) if isinstance(value, str) else value


def _runs_before_authentication() -> bool:
    later = dropwhile(lambda name: not name.startswith("throttlewatch."), settings.MIDDLEWARE)
    return "django.contrib.auth.middleware.AuthenticationMiddleware" in later


def _signed_in_user(request: Any) -> Identity | None:
    """The user of a token that is checked without the database may have an id and no name."""
    user = getattr(request, "user", None)
    return Identity(user=user.get_username() or user.pk) if user is not None and user.is_authenticated else None


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """Django would log each refusal, and mail each 503 to the admins."""
    return _REFUSED not in getattr(getattr(record, "request", None), "META", ())


def _close_then(close: Callable[[], None], release: Callable[[], object]) -> None:
    try:
        close()
    finally:
        release()
