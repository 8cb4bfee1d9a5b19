"""An entry for Django's `MIDDLEWARE`. Placed after `AuthenticationMiddleware`, it knows `request.user`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

from django import urls

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.web.django import AWAITS_THROTTLE, DjangoAdapter, as_limiter, limiter_setting


class _MiddlewareAdapter(DjangoAdapter):
    """Leaves the policies that depend on the caller to our throttle class, on the views that have it."""

    def __init__(self, limiter: Limiter) -> None:
        super().__init__(limiter)
        self._has_throttle: dict[str, bool] = {}

    def route_for_anonymous(
        self, policies: Policies, route: MatchedRoute, raw: WSGIEnvironment, path: str
    ) -> MatchedRoute:
        if route.endpoint not in self._has_throttle:
            with suppress(Exception):  # No route, or a converter of the application's that cannot run here.
                self._has_throttle[route.endpoint] = _has_throttle(urls.resolve(path).func)
        if not self._has_throttle.get(route.endpoint):
            return route
        raw[AWAITS_THROTTLE] = True
        return policies.before_authentication(route)


def _has_throttle(view: Any) -> bool:
    inherited = getattr(getattr(view, "cls", None), "throttle_classes", ())
    classes = getattr(view, "initkwargs", {}).get("throttle_classes", inherited)
    return isinstance(classes, list | tuple) and any(
        hasattr(each, "applies_throttlewatch_policies") for each in classes
    )


class RateLimitMiddleware:
    """Reads the settings `THROTTLEWATCH_LIMITER` (a `Limiter`, or a policy file's path) and `THROTTLEWATCH_IDENTIFY`.

    `THROTTLEWATCH_IDENTIFY` and `THROTTLEWATCH_ABSOLUTE` are functions, or their dotted paths. A view finds the
    limiter as `request.limiter`.
    """

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self.limiter = as_limiter(limiter_setting())
        self._get_response = get_response
        self._adapter = _MiddlewareAdapter(self.limiter)

    def __call__(self, request: Any) -> Any:
        request.limiter, adapter = self.limiter, self._adapter
        admission = adapter.admit_blocking(request.META, request.path_info, request)
        if admission is None:
            return self._get_response(request)
        if admission.response is not None:
            return adapter.respond(request, admission.response)
        try:
            if AWAITS_THROTTLE in request.META:
                response = adapter.serve(admission, self._serve_with_throttle, request, admission)
            else:
                response = adapter.serve(admission, self._get_response, request)
            return adapter.finish(request, admission, response)
        except BaseException:
            admission.release()
            raise

    def _serve_with_throttle(self, request: Any, outer: Admission) -> Any:
        response = self._get_response(request)
        if AWAITS_THROTTLE not in request.META or response.status_code < 400:
            return response
        # The view turned the request away before its throttle ran, as it does for a wrong token.
        admission = self._adapter.admit_blocking(request.META, request.path_info, request, outer)
        if admission is not None and admission.response is not None:
            return self._adapter.respond(request, admission.response)
        return response if admission is None else self._adapter.finish(request, admission, response)
