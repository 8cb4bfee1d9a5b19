"""A throttle class for Django REST framework. It runs after that framework's authentication, so it knows the user."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from rest_framework.throttling import BaseThrottle  # type: ignore[import-untyped]

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.web.django import AWAITS_THROTTLE, DjangoAdapter, as_limiter, limiter_setting

_adapter_of = cache(DjangoAdapter)
_limiters: dict[object, Limiter] = {}
_making = threading.Lock()


def _limiter_of(setting: Limiter | str | Path) -> Limiter:
    """One for all threads. A second would count in a file that no other worker reads."""
    if setting not in _limiters:
        with _making:
            if setting not in _limiters:
                _limiters[setting] = as_limiter(setting)
    return _limiters[setting]


class RateLimitThrottle(BaseThrottle):  # type: ignore[misc]
    """For `DEFAULT_THROTTLE_CLASSES` or a view's `throttle_classes`, with or without the Django middleware.

    It applies every matching policy that the middleware has not, and reads the same settings.
    """

    applies_throttlewatch_policies = True
    """How the middleware knows this class without importing the framework."""

    def allow_request(self, request: Any, view: Any) -> bool:
        if not hasattr(request, "limiter"):
            request.limiter = _limiter_of(limiter_setting())
        limiter: Limiter = request.limiter
        adapter = _adapter_of(limiter)
        request.META.pop(AWAITS_THROTTLE, None)
        admission = adapter.admit_blocking(request.META, request.path_info, request, limiter.engine.serving.get())
        if admission is not None and (response := admission.response) is not None:
            self._retry_after = response.headers.get("retry-after")
            _on_response(view, lambda _: adapter.respond(request, response))
            return False
        if admission is not None:
            _serve(adapter, view, admission)
        return True

    def wait(self) -> int | None:
        return int(self._retry_after) if self._retry_after else None


def _on_response(view: Any, change: Callable[[Any], Any]) -> None:
    """A throttle is shown no response, but a view object serves one request alone, so it can be made to show it."""
    finalize = view.finalize_response
    view.finalize_response = lambda *arguments, **options: change(finalize(*arguments, **options))


def _serve(adapter: DjangoAdapter, view: Any, admission: Admission) -> None:
    """Until the view ends, its own checks join the admission, and its concurrency slots stay taken."""
    token = adapter.engine.serving.set(admission.outer or admission)
    handle_exception = view.handle_exception
    if admission.decision is not None and admission.decision.hold is not None:
        admission.decision.hold.await_status()

    def leave() -> None:
        admission.finished = True
        adapter.engine.serving.reset(token)

    def finish(response: Any) -> Any:
        leave()
        return adapter.finish(view.request, admission, response)

    def handle_or_release(error: Exception) -> Any:
        try:
            return handle_exception(error)
        except BaseException:
            leave()
            admission.release()
            raise

    view.handle_exception = handle_or_release
    _on_response(view, finish)
