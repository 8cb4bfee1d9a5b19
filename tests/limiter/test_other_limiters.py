"""The middleware around applications that already have a limiter."""

from contextlib import ExitStack
from email.utils import formatdate
from types import ModuleType, SimpleNamespace

import flask
import flask_limiter
import pytest
import slowapi
import slowapi.errors
import slowapi.middleware
import slowapi.util
from django import http, urls
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.test import override_settings
from fastapi import FastAPI, Request, Response
from starlette.testclient import TestClient

from tests.limiter.test_frameworks import django_project, wsgi_client
from tests.support.limiter import ANN, START, call
from throttlewatch.limiter import RateLimitMiddleware, WSGIRateLimitMiddleware

OURS = "throttlewatch.limiter.django.RateLimitMiddleware"
ROUTE = "/orders/{id}"


def around_slowapi(limiter, _stack, as_middleware=False):
    app = FastAPI()
    options = {"default_limits": ["5/minute"], "headers_enabled": True, "key_style": "endpoint"}
    app.state.limiter = theirs = slowapi.Limiter(key_func=slowapi.util.get_remote_address, **options)
    app.add_exception_handler(slowapi.errors.RateLimitExceeded, slowapi._rate_limit_exceeded_handler)

    def order(request: Request):
        return Response("ok")

    app.get(ROUTE)(order if as_middleware else theirs.limit("5/minute")(order))
    if as_middleware:
        app.add_middleware(slowapi.middleware.SlowAPIMiddleware)
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return TestClient(app, client=(ANN, 50_000))


def around_slowapi_middleware(limiter, stack):
    return around_slowapi(limiter, stack, as_middleware=True)


def around_flask_limiter(limiter, _stack):
    app = flask.Flask(__name__)
    options = {"default_limits": ["5/minute"], "headers_enabled": True, "storage_uri": "memory://"}
    app.theirs = flask_limiter.Limiter(flask_limiter.util.get_remote_address, app=app, **options)
    app.get("/orders/<id>")(lambda id: "ok")
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter)
    return wsgi_client(app)


def django_client(limiter, stack, view, *middleware, **settings):
    django_project(limiter, stack, MIDDLEWARE=[OURS, *middleware], THROTTLEWATCH_LIMITER=limiter, **settings)
    module = ModuleType("urls")
    stack.enter_context(override_settings(ROOT_URLCONF=module))
    module.urlpatterns = [urls.path("orders/<id>", view())]
    cache.clear()
    return wsgi_client(get_wsgi_application())


def around_drf(limiter, stack):
    def view():
        from rest_framework import renderers, response, throttling, views

        class Token:
            def authenticate(self, request):
                return SimpleNamespace(is_authenticated=True, pk=1, get_username=lambda: "Ann"), None

        class Order(views.APIView):
            authentication_classes, renderer_classes = (Token,), (renderers.JSONRenderer,)
            throttle_classes = (type("Five", (throttling.UserRateThrottle,), {"rate": "5/minute"}),)

            def get(self, request, id):
                return response.Response("ok")

        return Order.as_view()

    return django_client(limiter, stack, view)


def too_many(_request, _error):
    return http.HttpResponse(status=429)


def around_django_ratelimit(limiter, stack, *middleware):
    def view():
        from django_ratelimit.decorators import ratelimit

        return ratelimit(key="ip", rate="5/d")(lambda request, id: http.HttpResponse("ok"))

    return django_client(limiter, stack, view, *middleware, RATELIMIT_VIEW=f"{__name__}.too_many")


def around_django_ratelimit_middleware(limiter, stack):
    return around_django_ratelimit(limiter, stack, "django_ratelimit.middleware.RatelimitMiddleware")


@pytest.mark.parametrize("policies", [{}, {"loose": {"limit": "99/minute"}}], ids=["alone", "beside ours"])
@pytest.mark.parametrize(
    ("around", "status", "client"),
    [
        (around_slowapi, 429, ANN),
        (around_slowapi_middleware, 429, ANN),
        (around_flask_limiter, 429, ANN),
        (around_drf, 429, "ann"),
        (around_django_ratelimit, 403, ANN),
        (around_django_ratelimit_middleware, 429, ANN),
    ],
)
def test_each_refusal_of_another_limiter_is_recorded_once(build, sink, policies, around, status, client):
    with ExitStack() as stack, build(policies, sink=sink) as limiter:
        browser = around(limiter, stack)
        replies = [browser.get(f"/orders/{number}", headers={"user-agent": "curl"}) for number in range(30)]
    assert [reply.status_code for reply in replies] == [200] * 5 + [status] * 25
    assert all(len(reply.headers.get_list("x-ratelimit-limit")) <= 1 for reply in replies)
    assert not any("ratelimit" in reply.headers for reply in replies[5:])
    assert [(event.path, event.retry_after) for event in sink.rejections] == [
        (reply.url.path, float(reply.headers.get("retry-after", 0)) or None) for reply in replies[5:]
    ]
    assert {
        (event.policy, event.enforced, event.status, event.endpoint, event.client, event.ip, event.user_agent)
        for event in sink.rejections
    } == {("application", True, status, ROUTE, client, ANN, "curl")}
    ours = {(name, ROUTE): (30, 0, 0) for name in policies}
    assert sink.counts() == {("*", ROUTE): (30, 25, 0), ("application", ROUTE): (30, 25, 0), **ours}


def answering(status, retry_after=None):
    async def app(scope, receive, send):
        headers = [(b"retry-after", retry_after.encode())] if retry_after else []
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body"})

    return app


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        (" 1.5 ", 1.5),
        (formatdate(START + 90, usegmt=True), 90),
        (formatdate(START + 90), 90),
        (formatdate(START - 90, usegmt=True), None),
        ("9" * 400, 1e9),
        *[(text, None) for text in ("soon", "-3", "nan", "Fri, 99 Jan 99999999999 00:00:00 GMT", "²")],
    ],
)
def test_retry_after_is_seconds_or_a_date(build, sink, header, seconds):
    with build({}, sink=sink) as limiter:
        call(RateLimitMiddleware(answering(429, header), limiter))
    assert [event.retry_after for event in sink.rejections] == [seconds]


def test_our_own_refusals_are_not_the_application_s(build, sink):
    with build({"p": {"limit": "1/minute"}}, sink=sink) as limiter:
        app = RateLimitMiddleware(answering(429), limiter)
        assert [call(app).status for _ in range(3)] == [429] * 3
    assert sink.counts() == {("*", "/"): (3, 3, 0), ("p", "/"): (3, 2, 0), ("application", "/"): (1, 1, 0)}


@pytest.mark.parametrize(
    ("status", "settings"), [(503, {}), (403, {}), (429, {"observe": False}), (429, {"exclude": {"paths": "/"}})]
)
def test_nothing_else_is_recorded(build, sink, status, settings):
    with build({}, sink=sink, **settings) as limiter:
        call(RateLimitMiddleware(answering(status), limiter))
    assert not sink.rejections
    assert (("application", "/") in sink.counts()) == (not settings)


def test_a_policy_of_the_file_keeps_the_name_application(build, sink):
    with build({"application": {"limit": "9/minute"}}, sink=sink) as limiter:
        call(RateLimitMiddleware(answering(429), limiter))
    assert sink.counts() == {
        ("*", "/"): (1, 1, 0),
        ("application", "/"): (1, 0, 0),
        ("application-429", "/"): (1, 1, 0),
    }


def test_with_no_policy_the_caller_is_looked_up_only_for_a_refusal(build, sink):
    asked = []
    with build({}, sink=sink) as limiter:
        for status in (200, 429):
            call(RateLimitMiddleware(answering(status), limiter, identify=lambda _: asked.append(1) or {"user": "ann"}))
    assert (len(asked), [event.client for event in sink.rejections]) == (1, ["ann"])
