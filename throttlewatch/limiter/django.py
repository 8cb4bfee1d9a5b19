"""An entry for Django's `MIDDLEWARE`. Placed after `AuthenticationMiddleware`, it knows `request.user`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

from django import urls

from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.web.django import AWAITS_THROTTLE, DjangoGate, as_limiter, limiter_setting


class _MiddlewareGate(DjangoGate):
    """Leaves the policies that depend on the caller to our throttle class, on the views that have it."""

    def __init__(self, limiter: Limiter) -> None:
        super().__init__(limiter)
        self._has_throttle: dict[str, bool] = {}

    def plan_for_anonymous(
        self, policies: Policies, route: MatchedRoute, environ: WSGIEnvironment, path: str
    ) -> MatchedRoute:
        if route.endpoint not in self._has_throttle:
            with suppress(Exception):  # No route, or a converter of the application's that cannot run here.
                self._has_throttle[route.endpoint] = _has_throttle(urls.resolve(path).func)
        if not self._has_throttle.get(route.endpoint):
            return route
        environ[AWAITS_THROTTLE] = True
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
        self._gate = _MiddlewareGate(self.limiter)

    def __call__(self, request: Any) -> Any:
        request.limiter, gate = self.limiter, self._gate
        outcome = gate.admit(request.META, request.path_info, request)
        if outcome is None:
            return self._get_response(request)
        if isinstance(outcome, Response):
            return gate.respond(request, outcome)
        admission, decision = outcome
        if AWAITS_THROTTLE in request.META:
            response = gate.serve(admission, decision, self._serve_with_throttle, request, admission)
        else:
            response = gate.serve(admission, decision, self._get_response, request)
        return gate.finish(request, admission, decision, response)

    def _serve_with_throttle(self, request: Any, admission: Admission) -> Any:
        response = self._get_response(request)
        if AWAITS_THROTTLE not in request.META or response.status_code < 400:
            return response
        # The view turned the request away before its throttle ran, as it does for a wrong token.
        outcome = self._gate.admit(request.META, request.path_info, request, admission)
        if isinstance(outcome, Response):
            return self._gate.respond(request, outcome)
        return response if outcome is None else self._gate.finish(request, *outcome, response)
