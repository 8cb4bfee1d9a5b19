"""What is particular to ASGI, and FastAPI's dependency."""

import asyncio
from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, Response, WebSocket
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient, WebSocketDenialResponse

from tests.support.limiter import ANN, BOB, acall, call, echo, settled
from throttlewatch.limiter import ConfigError, Decision, RateLimitMiddleware, UnknownPolicy
from throttlewatch.limiter.fastapi import RateLimit

ONE = {"limit": "1/minute"}
SLOT = {"algorithm": "concurrency", "limit": 1}


@pytest.fixture
def app():
    app = FastAPI()
    app.api_route("/", methods=["GET", "POST"])(lambda: "hello")
    return app


def test_chunks_pass_at_once_and_a_client_that_leaves_frees_its_slot(limited, app):
    async def endless():
        yield b"first"
        await asyncio.Event().wait()

    app.get("/stream")(lambda: StreamingResponse(endless()))
    app.add_middleware(RateLimitMiddleware, limiter=limited({"p": SLOT}))

    async def scenario():
        arrived, leave = asyncio.Event(), asyncio.Event()
        streaming = asyncio.create_task(
            acall(app, "/stream", on_send=lambda message: message.get("body") and arrived.set(), leave=leave)
        )
        await arrived.wait()
        during = await acall(app)
        leave.set()
        body = (await streaming).body
        await settled()
        return body, during.status, (await acall(app)).status

    assert asyncio.run(scenario()) == (b"first", 429, 200)


def test_a_body_of_undeclared_length_is_capped(build):
    app = RateLimitMiddleware(echo, build({"p": {"limit": "9/minute", "max_body": 10}}))
    assert call(app, chunks=[b"12345"] * 2).body == b"1234512345"
    assert call(app, chunks=[b"12345"] * 3).status == 413
    assert (
        call(app, chunks=[b"12345"] * 3, headers={"content-length": "1", "transfer-encoding": "chunked"}).status == 413
    )


def test_a_websocket_s_handshake_is_limited_and_holds_its_slot(build, app):
    @app.websocket("/live")
    async def live(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())

    app.add_middleware(RateLimitMiddleware, limiter=build({"p": SLOT}))
    with TestClient(app) as client:
        for _ in range(2):
            with client.websocket_connect("/live") as socket:
                with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect("/live"):
                    pass
                socket.send_text("hello")
                assert (denial.value.status_code, socket.receive_text()) == (429, "hello")


def test_shutdown_flushes_events(build, sink, app):
    app.add_middleware(RateLimitMiddleware, limiter=build({"p": ONE}, sink=sink))
    with TestClient(app) as client:
        assert [client.get("/").status_code for _ in range(2)] == [200, 429]
    assert sink.counts()["*", "/"] == (2, 1, 0)


def test_no_peer_is_one_key_and_one_log_line(build, caplog):
    app = RateLimitMiddleware(echo, build({"p": ONE}))
    assert [call(app, ip=None).status for _ in range(3)] == [200, 429, 429]
    (line,) = caplog.messages
    assert "trusted_proxies: [unix]" in line


def test_policies_match_below_the_root_path(build):
    app = RateLimitMiddleware(echo, build({"p": {**ONE, "match": {"path": "/login"}}}))
    assert [call(app, path, root_path="/api").status for path in ("/api/login", "/login", "/api/a")] == [200, 429, 200]


def test_the_user_comes_from_starlette_s_authentication(build, app):
    class Backend(AuthenticationBackend):
        async def authenticate(self, connection):
            if name := connection.query_params.get("as"):
                return AuthCredentials(["staff"]), SimpleUser(name)
            return None

    app.add_middleware(RateLimitMiddleware, limiter=build({"p": {**ONE, "key": "user", "match": {"groups": "staff"}}}))
    app.add_middleware(AuthenticationMiddleware, backend=Backend())
    assert [call(app, f"/?as={name}").status for name in ("ann", "bob", "ann", "", "")] == [200, 200, 429, 200, 200]


@pytest.mark.parametrize("order", [1, -1])
def test_a_page_with_cookies_reads_a_refusal_on_either_side_of_cors(build, app, order):
    origin = {"origin": "https://shop.example"}
    cors = {"allow_origins": [origin["origin"]], "allow_methods": ["*"], "allow_credentials": True}
    limiter = build({"p": ONE}, cors_origins=origin["origin"])
    for middleware, options in [(CORSMiddleware, cors), (RateLimitMiddleware, {"limiter": limiter})][::order]:
        app.add_middleware(middleware, **options)
    client = TestClient(app, headers=origin)
    assert client.options("/", headers={"access-control-request-method": "POST"}).status_code == 200
    assert client.post("/").status_code == 200
    headers = client.post("/").headers
    assert headers["access-control-allow-origin"] == "https://shop.example"
    assert headers["access-control-allow-credentials"] == "true"
    assert "Retry-After" in headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in client.post("/", headers={"origin": "https://other.example"}).headers


def test_the_dependency_limits_one_route(limited, app):
    limiter = limited({"export": ONE})

    @app.get("/export/{id}")
    def export(decision: Annotated[Decision, Depends(RateLimit(limiter, "export"))]):
        return decision.remaining

    first, second = call(app, "/export/1"), call(app, "/export/2")
    assert (first.body, first.headers["ratelimit"]) == (b"0", '"export";r=0;t=60')
    assert (second.status, second.headers["retry-after"]) == (429, "60")
    assert second.headers["content-type"] == "application/problem+json"
    assert [call(app).status, call(app, "/export/1", ip=BOB).status] == [200, 200]


def test_the_dependency_holds_its_slot_to_the_end_of_the_response(build, app):
    limiter = build({"p": SLOT})
    slot = [Depends(RateLimit(limiter, "p"))]
    app.get("/stream", dependencies=slot)(lambda: StreamingResponse(str(limiter.hit("p", ANN).status) for _ in "a"))
    app.get("/fail", dependencies=slot)(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(app, "/fail")
    assert [call(app, "/stream").body for _ in range(2)] == [b"429"] * 2


@pytest.mark.parametrize("with_middleware", [True, False])
def test_dependencies_and_a_handler_s_check_are_one_request_with_one_set_of_headers(build, sink, app, with_middleware):
    policies = {"all": {"limit": "9/minute"}, "tight": {**ONE, "manual": True}, "own": {**ONE, "manual": True}}
    limiter = build(policies, sink=sink)
    dependencies = [Depends(RateLimit(limiter, name)) for name in ("all", "tight")]
    app.get("/export/{id}", dependencies=dependencies)(lambda: limiter.hit("own", "k").allowed)
    if with_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
    with TestClient(app) as client:
        first, second = client.get("/export/1"), client.get("/export/2")
    assert (first.headers["ratelimit"], first.headers["x-ratelimit-remaining"]) == (
        '"all";r=8;t=60, "tight";r=0;t=60',
        "0",
    )
    assert (second.status_code, second.headers["x-ratelimit-remaining"]) == (429, "0")
    limiter.close()
    rows = {"*": (2, 1, 0), "all": (2, 0, 0), "tight": (2, 1, 0), "own": (1, 0, 0)}
    rows |= {"application": (2, 0, 0)} if with_middleware else {}
    assert sink.counts() == {(policy, "/export/{id}"): row for policy, row in rows.items()}


def test_the_dependency_reads_a_client_id_from_the_route_s_form(build, app):
    limiter = build({"p": {**ONE, "key": "client"}}, identity={"client_from": "form"})

    @app.post("/token", dependencies=[Depends(RateLimit(limiter, "p"))])
    def token(client_id: Annotated[str, Form()]):
        return client_id

    assert [TestClient(app).post("/token", data={"client_id": name}).status_code for name in "aba"] == [200, 200, 429]


def test_a_dependency_that_cannot_work_stops_start_up(build):
    limiter = build({"p": {**ONE, "max_body": 10}})
    with pytest.raises(UnknownPolicy):
        RateLimit(limiter, "q")
    with pytest.raises(ConfigError, match="max_body"):
        RateLimit(limiter, "p")


@pytest.mark.parametrize("events", [False, True])
def test_a_dependency_s_refusal_has_one_of_each_header_and_spends_nothing(limited, app, sink, events):
    policies = {
        "all": {"limit": "10/minute"},
        "slots": {**SLOT, "limit": 2},
        "first": {"limit": "8/minute", "manual": True},
    }
    limiter = limited({**policies, "tight": {"limit": "3/minute", "manual": True}}, sink=sink if events else None)
    app.get("/export", dependencies=[Depends(RateLimit(limiter, name)) for name in ("first", "tight")])(lambda: "ok")
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    starts = []
    for _ in range(5):
        reply = call(app, "/export", on_send=lambda message: "status" in message and starts.append(message))
    assert [start["status"] for start in starts] == [200, 200, 200, 429, 429]
    assert all(len(start["headers"]) == len(dict(start["headers"])) for start in starts)
    assert reply.headers["ratelimit"] == '"all";r=7;t=60, "slots";r=2, "first";r=5;t=60, "tight";r=0;t=60'
    assert [limiter.hit(name, ANN).remaining for name in policies] == [6, 1, 4]


@pytest.mark.parametrize(("manual", "left"), [("dependency", 6), ("handler", 4)])
def test_only_a_refusal_before_the_handler_gives_the_outer_charge_back(build, app, manual, left):
    limiter = build({"all": {"limit": "10/minute"}, "tight": {"limit": "3/minute", "manual": True}})
    app.get("/dependency", dependencies=[Depends(RateLimit(limiter, "tight"))])(lambda: "ok")
    app.get("/handler")(lambda: "ok" if (hit := limiter.hit("tight", "k")) else Response(*hit.response()))
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    assert [call(app, f"/{manual}").status for _ in range(5)] == [200, 200, 200, 429, 429]
    assert limiter.hit("all", ANN).remaining == left


def test_the_dependency_alone_puts_its_headers_on_every_response(build, app):
    def unauthorised():
        raise HTTPException(401)

    def typed(number: int):
        return number

    router = APIRouter(dependencies=[Depends(RateLimit(build({"p": {"limit": "9/minute"}}), "p"))])
    routes = {"/own": lambda: Response("ok", 202), "/raises": unauthorised, "/invalid": typed, "/plain": lambda: "ok"}
    for path, handler in routes.items():
        router.get(path)(handler)
    app.include_router(router)
    replies = [call(app, path) for path in routes]
    assert [(reply.status, reply.headers["x-ratelimit-remaining"]) for reply in replies] == [
        (202, "8"), (401, "7"), (422, "6"), (200, "5"),
    ]  # fmt: skip
    assert "ratelimit" not in call(app).headers


def always_starting_with(headers):
    start = {"type": "http.response.start", "status": 200, "headers": headers}

    async def app(scope, receive, send):
        await send(start)
        await send({"type": "http.response.body"})

    return app


def test_an_application_that_reuses_its_message_gets_fresh_headers_each_time(build):
    app = RateLimitMiddleware(always_starting_with([]), build({"p": {"limit": "5/minute"}}))
    assert [call(app, ip=ip).headers["x-ratelimit-remaining"] for ip in (ANN, ANN, BOB)] == ["4", "3", "4"]


def test_another_limiter_s_headers_stand_alone_in_the_capitals_that_django_sends(build):
    app = RateLimitMiddleware(always_starting_with([(b"X-RateLimit-Limit", b"7")]), build({"p": ONE}))
    assert call(app).headers == {"X-RateLimit-Limit": "7"}
