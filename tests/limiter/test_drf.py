"""Django REST framework with token authentication, with the throttle class alone and under the middleware."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import ModuleType, SimpleNamespace

import httpx
import pytest
from django import http, urls
from django.core.wsgi import get_wsgi_application
from django.test import override_settings

from tests.support.limiter import ANN, set_up_django
from throttlewatch.limiter import Limiter

set_up_django()  # The framework reads the settings as it is imported.

from rest_framework import authentication, exceptions, renderers, response, views  # noqa: E402

from throttlewatch.limiter.drf import RateLimitThrottle  # noqa: E402

MIDDLEWARE = ["throttlewatch.limiter.django.RateLimitMiddleware"]
TWO = {"limit": "2/minute"}


class Tokens(authentication.TokenAuthentication):
    def authenticate_credentials(self, key):
        if key == "wrong":
            raise exceptions.AuthenticationFailed
        return SimpleNamespace(is_authenticated=True, get_username=lambda: key), key


class View(views.APIView):
    authentication_classes, renderer_classes = (Tokens,), (renderers.JSONRenderer,)
    throttle_classes = (RateLimitThrottle,)

    def get(self, request, action):
        if action == "fail":
            raise RuntimeError("the view failed")
        if action == "missing":
            raise exceptions.NotFound
        if action == "stream":
            return http.StreamingHttpResponse(b"%d" % request.limiter.hit("p", "ann").allowed for _ in range(2))
        if action == "check" and not (attempt := request.limiter.hit("inner", "ann")):
            return response.Response(status=attempt.status)
        return response.Response("done")


@pytest.fixture
def serve(build, sink):
    def make(policies, middleware=MIDDLEWARE, throttles=(RateLimitThrottle,), **settings):
        limiter, module = build(policies, sink=sink, **settings), ModuleType("urls")
        module.urlpatterns = [
            urls.path("api/<action>", View.as_view(throttle_classes=throttles)),
            urls.path("page", lambda request: http.HttpResponse()),
        ]
        project = {"ROOT_URLCONF": module, "MIDDLEWARE": middleware, "THROTTLEWATCH_LIMITER": limiter}
        stack.enter_context(override_settings(**project, REST_FRAMEWORK={"UNAUTHENTICATED_USER": None}))
        transport = httpx.WSGITransport(get_wsgi_application(), False, remote_addr=ANN)
        client = httpx.Client(transport=transport, base_url="http://testserver")

        def get(token=None, path="/api/list", **headers):
            return client.get(path, headers=headers | ({"authorization": f"Token {token}"} if token else {}))

        get.limiter = limiter
        return get

    with ExitStack() as stack:
        yield make


both_ways = pytest.mark.parametrize("middleware", [[], MIDDLEWARE], ids=["alone", "under the middleware"])


def statuses(get, *tokens, **options):
    return [get(token, **options).status_code for token in tokens]


@both_ways
@pytest.mark.parametrize(("key", "anonymous"), [("user", 200), ("auto", 429)])
def test_each_user_has_a_budget_and_each_request_counts_once(serve, sink, caplog, middleware, key, anonymous):
    get = serve({"p": {**TWO, "key": key}}, middleware)
    assert statuses(get, None, None, None) == [200, 200, anonymous]
    assert statuses(get, "ann", "Ann", "ann", "bob") == [200, 200, 429, 200]
    get.limiter.close()
    refused = 1 + (anonymous == 429)
    assert sink.counts() == {
        ("*", "/api/{action}"): (7, refused, 0),
        ("p", "/api/{action}"): (7 if key == "auto" else 4, refused, 0),
        ("application", "/api/{action}"): (7 if middleware else 7 - refused, 0, 0),
    }
    assert (sink.rejections[-1].client, sink.rejections[-1].ip, caplog.messages) == ("ann", ANN, [])


@both_ways
def test_a_request_is_charged_to_all_of_its_policies_or_to_none(serve, middleware):
    get = serve({"all": {"limit": "9/minute", "key": "ip"}, "own": {**TWO, "key": "user", "status": 423}}, middleware)
    replies = [get("ann", origin="https://shop.example") for _ in range(4)]
    assert [reply.status_code for reply in replies] == [200, 200, 423, 423]
    assert replies[0].headers["ratelimit"] == '"all";r=8;t=60, "own";r=1;t=60'
    assert (replies[3].headers["retry-after"], replies[3].json()["violated-policies"]) == ("60", ["own"])
    assert all("RateLimit" in reply.headers["access-control-expose-headers"] for reply in replies)
    assert get("bob").headers["ratelimit"].startswith('"all";r=6')


def test_the_middleware_limits_what_never_reaches_the_throttle(serve, sink):
    get = serve({"p": TWO})
    assert statuses(get, "wrong", "wrong", "wrong", "ann") == [401, 401, 429, 200]
    assert statuses(get, "ann", path="/page") == statuses(get, "ann", path="/nowhere") == [429]
    get.limiter.close()
    assert sink.counts()["*", "/api/{action}"] == sink.counts()["p", "/api/{action}"] == (4, 1, 0)


@both_ways
def test_a_slot_is_held_while_a_response_streams_and_freed_however_it_ends(serve, middleware):
    get = serve({"p": {"algorithm": "concurrency", "limit": 1, "key": "user"}}, middleware)
    assert get("ann", "/api/stream").text == "00"
    assert [get("ann", f"/api/{end}").status_code for end in ("fail", "missing", "a", "a")] == [500, 404, 200, 200]


@both_ways
def test_only_failures_are_counted(serve, middleware):
    get = serve({"p": {**TWO, "key": "user", "count": "failures"}}, middleware)
    actions = ["a", "a", "a", "missing", "missing", "a"]
    assert [get("ann", f"/api/{action}").status_code for action in actions] == [200, 200, 200, 404, 404, 429]


@both_ways
def test_a_view_s_own_check_joins_the_request(serve, sink, middleware):
    get = serve({"p": {"limit": "9/minute"}, "inner": {"limit": "1/minute", "manual": True}}, middleware)
    assert statuses(get, "ann", "ann", path="/api/check") == [200, 429]
    get.limiter.close()
    assert sink.counts()["*", "/api/{action}"] == (2, 1, 0)


@both_ways
def test_an_excluded_user_and_a_policy_for_the_anonymous(serve, middleware):
    policies = {
        "all": {"limit": "4/minute", "key": "ip"},
        "guests": {"limit": "1/minute", "match": {"signed_in": False}},
    }
    get = serve(policies, middleware, exclude={"users": "monitor"})
    assert statuses(get, *["monitor"] * 5, None, None, "ann", "ann") == [*[200] * 6, 429, 200, 200]


def test_without_the_throttle_the_log_names_it(serve, caplog):
    get = serve({"p": {**TWO, "key": "user"}}, throttles=())
    assert statuses(get, *["ann"] * 12) == [200] * 12
    assert caplog.text.count("throttlewatch.limiter.drf.RateLimitThrottle") == 1


def test_the_first_requests_of_several_threads_share_one_limiter(serve, tmp_path, monkeypatch):
    get, together, made = serve({}, []), threading.Barrier(4), []
    (path := tmp_path / "limits.yaml").write_text("policies: {p: {limit: 2/hour}}")

    def from_file(path, read=Limiter.from_file):
        with suppress(threading.BrokenBarrierError):
            together.wait(0.5)
        made.append(limiter := read(path))
        return limiter

    monkeypatch.setattr(Limiter, "from_file", from_file)
    with override_settings(THROTTLEWATCH_LIMITER=path), ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(get, ["ann"] * 4))
    for limiter in made:
        limiter.close()
    assert sorted(reply.status_code for reply in replies) == [200, 200, 429, 429]
