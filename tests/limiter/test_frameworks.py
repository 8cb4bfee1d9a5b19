"""One application, written for each framework, behind the middleware that the framework takes."""

import json
import sys
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace

import flask
import httpx
import pytest
from django import http, urls
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.test import override_settings
from fastapi import APIRouter, FastAPI
from starlette import responses
from starlette.applications import Starlette
from starlette.requests import Request as StarletteRequest
from starlette.routing import Mount, Route
from starlette.testclient import TestClient
from werkzeug.routing import BaseConverter

from tests.support.limiter import ANN, BOB, set_up_django
from throttlewatch.events import encode_lines
from throttlewatch.limiter import Identity, RateLimitMiddleware, WSGIRateLimitMiddleware

ROUTES = ["/login", "/users/{id}", "/v1/orders/{id}", "/parts/{id}", "/echo", "/stream", "/fail", "/status/{id}"]
ONE = {"limit": "1/minute"}
SLOT = {"algorithm": "concurrency", "limit": 1}
FORM = {"content-type": "application/x-www-form-urlencoded"}


def answer(limiter, path, body):
    """What every framework's view does: a body or its chunks, a status, and headers."""
    if path == "/fail":
        raise RuntimeError("the handler failed")
    if path == "/stream":
        return (b"%d" % limiter.hit("slot", ANN).allowed for _ in range(2)), 200, {}
    if path == "/login" and body:
        account, password = body.decode().split(":")
        if not (attempt := limiter.hit("account", account)):
            return attempt.response()
        if password != "right":
            return b"", 401, {}
        attempt.refund()
    return body, int(path[-3:]) if path.startswith("/status") else 200, {}


def starlette_view(limiter):
    async def view(request: StarletteRequest):
        body, *rest = answer(limiter, request.url.path, await request.body())
        return (responses.Response if isinstance(body, bytes) else responses.StreamingResponse)(body, *rest)

    return view


def on_starlette(limiter, identify, _stack):
    view = starlette_view(limiter)
    routes = [Route(path, view, methods=["GET", "POST"]) for path in ROUTES if not path.startswith("/parts")]
    app = Starlette(routes=[*routes, Mount("/parts", routes=[Route("/{id}", view)])])
    app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=identify)
    return app


def on_fastapi(limiter, identify, _stack):
    app, router, mounted, view = FastAPI(), APIRouter(prefix="/orders"), FastAPI(), starlette_view(limiter)
    for path in ROUTES[:2] + ROUTES[4:]:
        app.add_api_route(path, view, methods=["GET", "POST"])
    router.get("/{id}")(view)
    mounted.get("/{id}")(view)
    app.include_router(router, prefix="/v1")
    app.mount("/parts", mounted)
    app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=identify)
    return app


def on_flask(limiter, identify, _stack):
    def view(**_):
        return answer(limiter, flask.request.path, flask.request.get_data())

    app, orders = flask.Flask(__name__), flask.Blueprint("orders", __name__)
    for path in ROUTES[:2] + ROUTES[3:]:
        app.add_url_rule(path.replace("{id}", "<string:id>"), path, view, methods=["GET", "POST"])
    orders.get("/orders/<id>")(view)
    app.register_blueprint(orders, url_prefix="/v1")
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter, identify=identify)
    return app


def django_project(limiter, stack, **settings):
    def view(request, **_):
        body, status, headers = answer(limiter, request.path, request.body)
        kind = http.HttpResponse if isinstance(body, bytes) else http.StreamingHttpResponse
        return kind(body, status=status, headers=headers)

    set_up_django()
    module = ModuleType("urls")
    module.urlpatterns = [urls.path(path[1:].replace("{id}", "<str:id>"), view) for path in ROUTES[:2] + ROUTES[3:]]
    module.urlpatterns.append(urls.path("v1/", urls.include([urls.path("orders/<id>", view)])))
    stack.enter_context(override_settings(ROOT_URLCONF=module, **settings))


def on_django(limiter, identify, stack, application=get_wsgi_application):
    settings = {"THROTTLEWATCH_LIMITER": limiter, "THROTTLEWATCH_IDENTIFY": identify}
    django_project(limiter, stack, MIDDLEWARE=["throttlewatch.limiter.django.RateLimitMiddleware"], **settings)
    return application()


def on_django_asgi(limiter, identify, stack):
    return on_django(limiter, identify, stack, get_asgi_application)


def on_django_wrapped(limiter, identify, stack):
    django_project(limiter, stack)
    return WSGIRateLimitMiddleware(get_wsgi_application(), limiter, identify=identify)


def wsgi_client(app, ip=ANN):
    return httpx.Client(transport=httpx.WSGITransport(app, False, remote_addr=ip), base_url="http://testserver")


@pytest.fixture(params=[on_fastapi, on_starlette, on_flask, on_django, on_django_asgi, on_django_wrapped])
def serve(request, build, sink):
    """Gives a client of the application, with its `limiter`."""

    def make(policies, identify=None, ip=ANN, **settings):
        limiter = build(policies, sink=sink, **settings)
        app = request.param(limiter, identify, stack)
        if request.param in (on_fastapi, on_starlette, on_django_asgi):
            client = TestClient(app, raise_server_exceptions=False, client=(ip, 50_000))
        else:
            client = wsgi_client(app, ip)
        client.limiter = limiter
        return client

    with ExitStack() as stack:
        yield make


def statuses(client, *paths, method="GET", **options):
    return [client.request(method, f"http://testserver{path}", **options).status_code for path in paths]


def test_headers_and_the_problem_body(serve, clock):
    client = serve({"login": {"algorithm": "fixed_window", "limit": "1/20s"}})
    expected = {
        "ratelimit-policy": '"login";q=1;w=20',
        "ratelimit": '"login";r=0;t=20',
        "x-ratelimit-limit": "1",
        "x-ratelimit-remaining": "0",
        "x-ratelimit-reset": "20",
    }
    assert dict(client.get("/echo").headers).items() >= expected.items()
    clock.advance(19.2)
    refused = client.get("/echo")
    assert (refused.status_code, refused.headers["content-type"]) == (429, "application/problem+json")
    assert (refused.headers["retry-after"], refused.headers["ratelimit"]) == ("1", '"login";r=0;t=1')
    assert refused.json()["type"] == "https://iana.org/assignments/http-problem-types#quota-exceeded"
    assert refused.json()["violated-policies"] == ["login"]
    clock.advance(1)
    assert statuses(client, "/echo") == [200]


def test_a_route_is_one_endpoint_whether_admitted_or_refused(serve, sink):
    client = serve({"p": {"limit": "3/minute"}})
    paths = [f"{route}/{name}" for name in ("a", "b") for route in ("/users", "/v1/orders", "/parts")]
    assert statuses(client, *paths, params={"password": "hunter2"}) == [200] * 3 + [429] * 3
    client.limiter.close()
    rows = {"*": (2, 1, 0), "p": (2, 1, 0), "application": (1, 0, 0)}
    assert sink.counts() == {(policy, route): row for policy, row in rows.items() for route in ROUTES[1:4]}
    assert [(event.path, event.ip) for event in sink.rejections] == [(path, ANN) for path in paths[3:]]
    assert b"hunter2" not in encode_lines(sink.events)


def test_other_forms_of_a_path_share_its_budget(serve):
    client = serve({"p": {**ONE, "match": {"path": "/login"}}})
    assert statuses(client, "/login", "//login", "/login/", "/%6cogin", "/echo") == [200, 429, 429, 429, 200]


def test_log_only_and_excluded_requests_show_nothing(serve, sink):
    client = serve({"p": {**ONE, "mode": "log_only"}}, exclude={"paths": "/echo"})
    replies = [client.get(path) for path in ("/login", "/login", "/echo")]
    assert [(reply.status_code, "ratelimit" in str(reply.headers)) for reply in replies] == [(200, False)] * 3
    client.limiter.close()
    assert sink.counts() == {
        ("*", "/login"): (2, 0, 1),
        ("p", "/login"): (2, 0, 1),
        ("application", "/login"): (2, 0, 0),
    }


def test_a_slot_is_held_while_a_response_streams_and_freed_however_it_ends(serve):
    client = serve({"slot": SLOT})
    streamed = client.get("/stream")
    assert (streamed.text, streamed.headers["ratelimit-policy"]) == ("00", '"slot";q=1;qu="concurrent-requests"')
    assert statuses(client, "/fail", "/nowhere", "/echo", "/stream") == [500, 404, 200, 200]


def test_a_login_handler_s_check_joins_the_request(serve, sink):
    account = {"limit": "2/minute", "key": "target", "count": "failures", "manual": True}
    client = serve({"all": {"limit": "99/minute"}, "account": account})
    tries = ["ann:right"] * 3 + ["Ann:a", " ann:b", "bob:right", "ann:right"]
    replies = [client.post("/login", content=text) for text in tries]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 401, 401, 200, 429]
    assert (replies[-1].headers["retry-after"], replies[-1].headers["x-ratelimit-remaining"]) == ("60", "0")
    client.limiter.close()
    rows = {"*": (7, 1, 0), "all": (7, 0, 0), "account": (7, 1, 0), "application": (7, 0, 0)}
    assert sink.counts() == {(policy, "/login"): row for policy, row in rows.items()}
    assert [(event.target, event.client, event.method) for event in sink.rejections] == [("ann", ANN, "POST")]


@pytest.mark.parametrize(("failures", "codes"), [([], [200, 302, 404, 500]), ([200], [302, 404, 200, 200])])
def test_the_response_s_status_tells_a_failure(serve, failures, codes):
    client = serve({"p": {"limit": "2/minute", "count": "failures", "failure_statuses": failures}})
    paths = [f"/status/{code}" for code in codes]
    assert statuses(client, *paths, "/echo", follow_redirects=False) == [*codes, 429]


def test_a_preflight_spends_nothing_and_a_script_can_read_the_refusal(serve):
    client, origin = serve({"p": ONE}), {"origin": "https://shop.example"}
    assert client.options("/echo", headers={**origin, "access-control-request-method": "POST"}).status_code != 429
    assert statuses(client, "/echo", method="POST", headers=origin) == [200]
    refused = client.post("/echo", headers=origin)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (429, "*")
    assert "Retry-After" in refused.headers["access-control-expose-headers"]


def test_a_script_on_another_origin_may_read_the_headers_of_an_admitted_request(serve):
    client = serve({"p": {"limit": "9/minute"}})
    reply = client.get("/echo", headers={"origin": "https://shop.example"})
    exposed = reply.headers["access-control-expose-headers"].lower().split(", ")
    assert {name for name in reply.headers if "ratelimit" in name} == set(exposed) - {"retry-after"}
    assert "access-control-allow-origin" not in reply.headers, "which origins may read it is the application's choice"
    assert "access-control-expose-headers" not in client.get("/echo").headers


@pytest.mark.parametrize(("name", "form"), [("Forwarded", 'for="{}:1"'), ("X-Real-IP", "{}"), ("Fly-Client-IP", "{}")])
def test_only_the_named_header_gives_the_address(serve, name, form):
    client = serve({"p": ONE}, ip="10.0.0.1", trusted_proxies="private", client_address_header=name)
    sent = [{name: form.format(ip), "x-forwarded-for": f"192.0.2.{n}"} for n, ip in enumerate([ANN, ANN, BOB])]
    assert [client.get("/echo", headers=headers).status_code for headers in sent] == [200, 429, 200]


@pytest.mark.parametrize(("peer", "expected"), [(ANN, [200, 429, 429, 429]), ("10.0.0.1", [200, 429, 200, 200])])
def test_forwarded_addresses_are_believed_from_a_proxy_alone(serve, peer, expected):
    client = serve({"p": ONE}, ip=peer, trusted_proxies="10.0.0.0/8")
    chains = [f"{BOB}:5001", f"192.0.2.1, {BOB}:5002, 10.0.0.2", "[2001:db8::1]:443", "192.0.2.1"]
    assert [client.get("/echo", headers={"x-forwarded-for": chain}).status_code for chain in chains] == expected


@pytest.mark.parametrize(
    ("peer", "identity", "believed"),
    [
        ("10.0.0.1", {}, False),
        (ANN, {"user_header": "X-PP-User"}, False),
        ("10.0.0.1", {"user_header": "X-PP-User"}, True),
    ],
)
def test_identity_headers_are_off_until_named_and_need_a_proxy(serve, peer, identity, believed):
    client = serve({"p": ONE}, ip=peer, trusted_proxies="10.0.0.0/8", identity=identity)
    assert [client.get("/echo", headers={"x-pp-user": user}).is_success for user in "ab"] == [True, believed]


def test_identify_names_the_caller_and_its_failure_fails_no_request(serve, caplog):
    found = [Identity(user="ann"), {"user": "Ann"}, {"user": 7, "groups": ["a"]}]
    client = serve({"p": ONE}, identify=lambda _: found.pop(0))
    assert statuses(client, *["/echo"] * 5) == [200, 429, 200, 200, 429]
    assert caplog.text.count("`identify` failed") == 1


def test_a_client_id_comes_from_basic_auth_a_form_or_the_query(serve, sink):
    client = serve({"p": {**ONE, "key": "client"}}, identity={"client_from": "basic, form, query"})
    assert client.post("/echo", content="a=1&client_id=acme", headers=FORM).text == "a=1&client_id=acme"
    assert client.post("/echo", auth=("acme", "hunter2")).status_code == 429
    assert client.post("/echo?client_id=acme").status_code == 429
    large = "client_id=acme&a=" + "x" * 20_000
    assert client.post("/echo", content=large, headers=FORM).text == large
    client.limiter.close()
    assert [event.client for event in sink.rejections] == ["acme", "acme"]
    assert b"hunter2" not in encode_lines(sink.events)


def test_a_body_over_the_cap_is_refused_and_charged_nothing(serve, sink):
    client = serve({"p": {**ONE, "max_body": 10}})
    refused = client.post("/echo", content="x" * 11)
    assert (refused.status_code, refused.json()["detail"]) == (413, "Send at most 10 bytes.")
    assert "retry-after" not in refused.headers
    assert client.post("/echo", content="x" * 10).text == "x" * 10
    client.limiter.close()
    assert [event.status for event in sink.rejections] == [413]


def test_reading_one_s_limits_spends_nothing(serve):
    client = serve({"p": {"limit": "3/minute", "match": {"path": "/echo"}}}, limits_endpoint="/limits")
    client.get("/echo")
    for _ in range(3):
        (resource,) = client.get("/limits").json()["limits"]["rate"]
        assert (resource["uri"], resource["limit"][0]["remaining"]) == ("/echo", 2)


def test_a_flask_converter_that_needs_the_application_fails_no_request(build):
    class Product(BaseConverter):
        def to_python(self, value):
            return flask.current_app.config["PRODUCTS"][value]

    app = flask.Flask(__name__)
    app.config["PRODUCTS"], app.url_map.converters["product"] = {"7": "tea"}, Product
    app.get("/products/<product:product>")(lambda product: product)
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, build({"p": ONE}))
    assert statuses(wsgi_client(app), "/products/7", "/products/7") == [200, 429]


def test_a_wsgi_client_that_leaves_in_mid_stream_frees_its_slot(build):
    limiter = build({"slot": SLOT})
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": ANN}
    chunks = WSGIRateLimitMiddleware(lambda *_: iter(lambda: b"more", None), limiter)(environ, None)
    reader = iter(chunks)
    assert (next(reader), limiter.hit("slot", ANN).allowed) == (b"more", False)
    chunks.close()
    assert limiter.hit("slot", ANN)


def sign_in(get_response):
    def middleware(request):
        name = request.GET["as"]
        request.user = SimpleNamespace(is_authenticated=bool(name), get_username=lambda: name)
        return get_response(request)

    return middleware


def test_django_knows_its_user_and_reports_no_refusal_as_an_error(build, caplog):
    limiter = build({"p": {**ONE, "key": "user", "status": 503}})
    middleware = [f"{__name__}.sign_in", "throttlewatch.limiter.django.RateLimitMiddleware"]
    with ExitStack() as stack:
        django_project(limiter, stack, MIDDLEWARE=middleware, THROTTLEWATCH_LIMITER=limiter)
        paths = [f"/echo?as={name}" for name in ("ann", "bob", "ann", "", "")]
        assert statuses(wsgi_client(get_wsgi_application()), *paths) == [200, 200, 503, 200, 200]
    assert not caplog.records


def test_django_takes_a_policy_file_and_identify_by_name(tmp_path, monkeypatch):
    (tmp_path / "limits.yaml").write_text(json.dumps({"policies": {"p": ONE}}))
    monkeypatch.setitem(
        sys.modules, "shop", SimpleNamespace(who=lambda request: {"user": request.GET["as"]}, __spec__=True)
    )
    with ExitStack() as stack:
        client = wsgi_client(on_django(tmp_path / "limits.yaml", "shop.who", stack))
        assert statuses(client, "/echo?as=ann", "/echo?as=bob", "/echo?as=ann") == [200, 200, 429]
