"""Through each real proxy, callers get what the middleware gives them."""

import asyncio
import itertools
import re
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.support import gated
from tests.support.gated import send
from tests.support.limiter import Collector
from tests.support.services import Process, free_port, require, wait_for
from throttlewatch.gate import PROXIES
from throttlewatch.limiter import Limiter, RateLimitMiddleware

BALANCER = "127.0.0.9"
POLICIES = f"""
service: shop
events: events.jsonl
trusted_proxies: [{BALANCER}]
identity: {{user_header: X-User, api_key_header: Authorization}}
exclude: {{paths: [/ready]}}
cors_origins: [https://app.example]
policies:
  everyone: {{limit: 50/hour, key: auto}}
  login: {{match: {{path: /login, methods: POST}}, limit: 1/hour, key: auto}}
  search: {{match: {{path: "/café/{{id}}", query: q}}, limit: 1/hour, key: [api_key, id], status: 423}}
  busy: {{match: {{path: /busy}}, limit: 1/hour, key: ip, status: 503}}
  queued: {{match: {{path: /queued}}, algorithm: token_bucket, limit: 5/s, burst: 1, key: ip, queue: 1, max_wait: 20}}
"""
TOKEN = {"THROTTLEWATCH_GATE_TOKEN": "a-token-for-the-tests"}
NGINX = "location /moved { try_files $uri /; } location /denied { deny all; }"
OURS = re.compile(r"ratelimit|retry-after|access-control|cache-control|content-type|vary|throttlewatch")
_callers = (f"127.0.1.{number}" for number in itertools.count(1))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("gate"), free_port()
    (directory / "limits.yaml").write_text(POLICIES, "utf-8")
    (directory / "shop.mjs").write_text(
        gated.blocks(gated.HOW_TO, "js")[0].replace("3000", str(port)).replace("/login", "/in")
    )
    with ExitStack() as stack:
        stack.enter_context(Process([require("node"), "shop.mjs"], directory / "node.log", port=port, cwd=directory))
        gate = stack.enter_context(gated.gate(directory, "--workers", 2, env=TOKEN | {"XDG_STATE_HOME": directory}))
        yield SimpleNamespace(
            gate=gate, port=cache(lambda name: stack.enter_context(gated.proxy(name, gate, port, NGINX)))
        )
        assert "Traceback" not in gate.output()


def middleware(policies):
    """A `send` that goes to the middleware, before a service like the how-to's."""

    async def service(scope, receive, respond):
        await respond({"type": "http.response.start", "status": 200, "headers": []})
        await respond({"type": "http.response.body", "body": b"hello"})

    app = RateLimitMiddleware(service, Limiter(yaml.safe_load(policies) | {"events": "off", "observe": False}))

    def call(target, *lines, method="GET", caller):
        request = httpx.Request(method, f"http://shop.example{target}", headers=[line.split(": ") for line in lines])
        response = asyncio.run(httpx.ASGITransport(app, client=(caller, 1)).handle_async_request(request))
        return gated.Reply(response.status_code, dict(response.headers), asyncio.run(response.aread()))

    return call


def seen(reply):
    """Without the seconds that have passed."""
    headers = {name: value for name, value in reply.headers.items() if OURS.search(name)}
    if reply.body == b"hello" or not reply.body:
        headers.pop("content-type", None)  # Go makes one up.
    return re.sub(r"\b(3[456]\d\d|\d{4}-\S+Z)\b", "N", f"{reply.status} {sorted(headers.items())} {reply.body}")


@pytest.mark.parametrize("name", PROXIES)
def test_callers_get_what_the_middleware_gives(site, name):
    expected, caller, origin = middleware(POLICIES), next(_callers), "Origin: https://app.example"
    key, forwarded = f"Authorization: Bearer {name}", f"X-Forwarded-For: 198.51.100.1, 203.0.113.{PROXIES.index(name)}"
    requests = [
        *[("GET", "/", caller), ("GET", "/ready", caller), ("HEAD", "/?a=/login", caller, origin)],
        *[("OPTIONS", "/login", caller, origin, "Access-Control-Request-Method: POST")],
        *[("POST", "/login", caller), ("POST", "/%6cogin/", caller, origin), ("GET", "/login", caller)],
        *[("GET", "/caf%C3%A9/7?q=1", caller, key), ("GET", "/caf%C3%A9/007?%71", caller, key)],
        *[("GET", "/caf%C3%A9/7", caller, key), ("GET", "/caf%C3%A9/7?q", caller, f"{key}2")],
        *[("GET", "/busy", caller), ("GET", "/busy", caller), ("HEAD", "/busy", caller)],
        *[("POST", "/login", BALANCER, forwarded)] * 2,
        *[("POST", "/login", BALANCER, forwarded, f"X-User: {name}")] * 2,
    ]
    statuses = []
    for method, target, peer, *lines in requests:
        reply = send(site.port(name), target, *lines, method=method, caller=peer)
        assert seen(reply) == seen(expected(target, *lines, method=method, caller=peer)), (method, target)
        statuses.append(reply.status)
    assert [status for status in statuses if status != 200] == [429, 423, 503, 503, 429, 429]


@pytest.mark.parametrize("name", PROXIES)
def test_nothing_that_a_caller_sends_changes_their_address_path_or_identity(site, name):
    port, caller = site.port(name), next(_callers)
    ours = "Throttlewatch-Request, Throttlewatch-Token, X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method"
    addresses = "X-Forwarded-For", "X-Real-IP", "X-Envoy-External-Address", "X_Forwarded_For"
    paths = "X-Forwarded-Uri", "X-Original-URI", "X-Envoy-Original-Path", "X-Forwarded-Prefix", "X_Forwarded_Uri"
    elsewhere = [*(f"{header}: /ready" for header in paths), "X-Forwarded-Method: GET", "Throttlewatch-Token: x"]
    elsewhere += ["Throttlewatch-Request: 192.0.2.1 GET /ready"] * 2
    attempts = [
        ("/login", *(f"{header}: 192.0.2.1" for header in addresses), "Forwarded: for=192.0.2.1", "X-User: ann"),
        ("/login", f"X-Forwarded-For: 192.0.2.1, {BALANCER}", f"X-Forwarded-For: {BALANCER}", "X-User: bob"),
        ("/login", *elsewhere),
        ("/login", f"Connection: {ours}", *elsewhere),
        ("/login", "Transfer-Encoding: chunked"),
        ("/%4cOGIN",),
        ("/login#a",) if name in ("nginx", "envoy") else ("/login?#a",),  # Go takes it for part of the path.
        ("/login", "Connection: Upgrade", "Upgrade: websocket"),
        ("/login", "Expect: 100-continue", *(f"X-Long-{number}: {'é' * 7000}" for number in range(4))),
        *[(target,) for target in ("http://other.example/login", "//login", "/ready/../login")],
    ]
    attempts += [("/login/../../../../healthz",)] * (name != "traefik")  # It resolves this for the service too.
    assert send(port, "/login", method="POST", caller=caller).status == 200
    statuses = [send(port, *attempt, method="POST", caller=caller, body=b"0\r\n\r\n").status for attempt in attempts]
    assert statuses.count(429) + statuses.count(400) == len(attempts)
    assert statuses.count(400) <= 2  # The proxy's own
    assert send(port, "/login", "X-Odd: a\x01b", method="POST", caller=caller).status >= 400

    behind = f"X-Forwarded-For: 192.0.2.{PROXIES.index(name) + 10}"
    statuses = [
        send(port, "/login", behind, *lines, method="POST", caller=BALANCER).status for lines in ([], elsewhere)
    ]
    assert statuses == [200, 429]


@pytest.mark.parametrize("name", PROXIES)
def test_a_request_waits_in_a_queue(site, name):
    caller = next(_callers)
    replies = [send(site.port(name), "/queued", caller=caller) for _ in range(2)]
    assert [(reply.status, '"queued";r=0' in reply.headers["ratelimit"]) for reply in replies] == [(200, True)] * 2


def test_nginx_charges_an_internal_redirect_once_and_keeps_its_own_403(site):
    caller = next(_callers)
    replies = [send(site.port("nginx"), path, caller=caller) for path in ("/moved", "/moved", "/denied")]
    assert [reply.headers.get("x-ratelimit-remaining") for reply in replies[:2]] == ["49", "48"]
    assert (replies[2].status, replies[2].headers["content-type"]) == (403, "text/html")


def test_the_limits_endpoint_after_an_edit_and_an_edit_that_no_proxy_can_honour(site):
    def edit(text, logged):
        (site.gate.cwd / "limits.yaml").write_text(text, "utf-8")
        wait_for(lambda: site.gate.output().count(logged) >= 2, "both workers")

    ports = [site.port(name) for name in PROXIES if name != "traefik"]
    edit(edited := POLICIES + "limits_endpoint: /limits", "reloaded")
    edit(POLICIES + "  slow: {algorithm: concurrency, limit: 1}", "never reports the response")
    expected = seen(middleware(edited)("/limits", caller=(caller := next(_callers))))
    assert [seen(send(port, "/limits", caller=caller)) for port in ports] == [expected] * 3
    edit(POLICIES, "reloaded")


def test_requests_pass_while_the_gate_is_down_and_are_limited_when_it_returns(site):
    ports = [site.port(name) for name in PROXIES]
    assert site.gate.stop() == 0
    replies = [send(port, "/login", method="POST", body=b"x") for port in ports for _ in range(2)]
    assert [(reply.status, reply.body, reply.headers.get("ratelimit")) for reply in replies] == [
        (200, b"hello", None)
    ] * 8
    events = Collector(site.gate.cwd / "events.jsonl")
    assert {
        (event.gate, event.store) for event in events.events if getattr(event, "final", 0) and hasattr(event, "gate")
    } == {(True, "host")}
    site.gate.start()
    for port in ports:
        wait_for(lambda: send(port, "/login", method="POST").status == 429, "the limit")  # noqa: B023
