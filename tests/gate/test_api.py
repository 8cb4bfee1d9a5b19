"""The JSON calls and the gate's HTTP, in this process and on a clock that tests move."""

import asyncio
import json
from collections import defaultdict

import pytest

from tests.support.limiter import ANN, BOB, Clock, Collector
from throttlewatch.events import Attempt
from throttlewatch.gate.connection import MOST_BYTES, Call, GateConnection
from throttlewatch.gate.service import Gate
from throttlewatch.limiter import Limiter

POLICIES = {
    "everyone": {"limit": "2/minute", "plans": {"pro": "3/minute"}},
    "account": {"manual": True, "key": "target", "count": "failures", "limit": "1/15m"},
    "queued": {"match": {"path": "/queued"}, "limit": "1/minute", "key": "ip", "queue": 1, "max_wait": 120},
}
ASK = b"GET /envoy/120//x HTTP/1.1\r\nThrottlewatch-Request: 192.0.2.1 GET /queued\r\n\r\n"


@pytest.fixture
def limiter():
    config = {"policies": POLICIES, "trusted_proxies": ["10.0.0.1"]}
    with Limiter(config, clock=Clock(), sink=(sink := Collector())) as limiter:
        limiter.events = lambda: limiter.close() or sink
        yield limiter


def answer(gate, target, body=b"", **headers):
    headers = {name.replace("_", "-").encode(): [value.encode()] for name, value in headers.items()}
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    status, _, content = asyncio.run(gate.answer(Call(defaultdict(list, headers), target.encode(), b"POST", body)))
    return status, json.loads(content or "null")


def test_check_gives_the_response_or_the_headers_to_add(limiter):
    request = {
        "path": "/a%20b?c",
        "ip": "10.0.0.1",
        "headers": {"X-Forwarded-For": [BOB, ANN]},
        "user": 7,
        "plan": "Pro",
    }
    first, *_, last = (answer(Gate(limiter, "", True), "/v1/check", request)[1] for _ in range(4))
    assert (first["allowed"], first["remaining"], first["headers"]["ratelimit"]) == (True, 2, '"everyone";r=2;t=60')
    assert (last["allowed"], last["status"], last["headers"]["retry-after"], last["handle"]) == (False, 429, "60", None)
    assert json.loads(last["body"])["violated-policies"] == ["everyone"]
    assert [(each.ip, each.user, each.path) for each in limiter.events().rejections] == [(ANN, "7", "/a b")]


@pytest.mark.parametrize("api_only", [False, True])
def test_a_login_counts_as_one_request_and_its_attempt_names_the_caller(limiter, api_only):
    gate, headers = Gate(limiter, "", api_only), {"x-forwarded-for": f"{BOB}, {ANN}", "user-agent": "curl"}
    request = {"method": "post", "path": "/login", "headers": headers, "ip": ANN if api_only else None}
    for outcome in ("refund", "release", None):
        answer(gate, "/nginx/0", throttlewatch_request=f"{ANN} POST /login")
        limiter.reset("everyone", ANN)
        _, attempt = answer(gate, "/v1/hit", {"policy": "account", "key": "Ann", "request": request})
        assert attempt["allowed"] == bool(outcome)
        if outcome:
            assert answer(gate, f"/v1/{outcome}", {"handle": attempt["handle"]}) == (200, {"done": True})
    calls = ("peek", "reset", "peek")
    assert [answer(gate, f"/v1/{call}", {"policy": "account", "key": "ann"})[1].get("allowed") for call in calls] == [
        False,
        None,
        True,
    ]
    events = limiter.events()
    attempts = [(each.ip, each.target, each.user_agent, each.refunded) for each in events.of(Attempt)]
    assert attempts == [(ANN, "ann", "curl", True), (ANN, "ann", "curl", False)]
    assert {key: counts for key, counts in events.counts().items() if key[0] == "*"} == {("*", "/login"): (3, 1, 0)}


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [
        ("hit", b"{", "truncated"),
        ("hit", b'{"policy": "account", "key": "\xff"}', "UTF-8"),
        ("hit", {"policy": "acount", "key": "a"}, "acount"),
        ("hit", {"policy": "account"}, "`key`"),
        ("hit", {"policy": "account", "key": "a", "cost": 0}, "whole number"),
        ("check", {"usr": "ann"}, "`usr`"),
        ("check", {"cost": -1}, "whole number"),
        ("check", {"seconds": 10**6}, "`$.seconds`"),
        ("check", b'{"labels": {"a": %s}}' % (b"[" * 100_000), ""),
        ("refund", {"handle": "x"}, "not a handle"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_is_named_and_charges_nothing(limiter, call, body, cause):
    status, content = answer(Gate(limiter, "", True), f"/v1/{call}", body)
    assert (status, cause in content["error"], limiter.events().counts()) == (400, True, {})


def test_every_call_but_the_health_check_needs_the_token_and_no_web_page_may_call(limiter):
    gate, ask = Gate(limiter, "secret", False), {"throttlewatch_request": f"{ANN} GET /"}
    statuses = [
        answer(gate, "/healthz"),
        answer(gate, "/v1/check", {}, authorization="Bearer secret"),
        answer(gate, "/nginx/0", throttlewatch_token="secret", **ask),
        answer(gate, "/v1/check", {}, authorization="Bearer wrong"),
        answer(gate, "/nginx/0", authorization="Bearer secret", **ask),
        answer(gate, "/v1/check", {}, authorization="Bearer secret", origin="https://evil.example"),
        answer(gate, "/traefik/0", throttlewatch_token="secret", **ask),
    ]
    assert [status for status, _ in statuses] == [200, 200, 200, 401, 401, 403, 400]


def exchange(limiter, talk):
    async def main():
        gate = Gate(limiter, "", False)
        async with await asyncio.get_running_loop().create_server(
            lambda: GateConnection(gate.answer), "127.0.0.1", 0
        ) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            try:
                return await talk(reader, writer)
            finally:
                writer.close()

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (
            b"POST /v1/check HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\ntransfer-encoding: chunked\r\n\r\n"
            b"1\r\n{\r\n1\r\n}\r\n0\r\n\r\nGET /x HTTP/1.0\r\n\r\n",
            [200, 404],
        ),
        (ASK + ASK.replace(b"120", b"119") + b"HEAD /healthz HTTP/1.0\r\n\r\n", [200, 429, 200]),  # Too brief to queue
        (b"\x16\x03\x01", [400]),
        (b"GET /envoy/0/ HTTP/1.1\r\ncookie: " + b"x" * 2 * MOST_BYTES, [413]),
    ],
    ids=["chunks, with an offer of HTTP/2", "pipelined", "TLS", "endless"],
)
def test_http(limiter, sent, statuses):
    async def talk(reader, writer):
        writer.write(sent)
        await writer.drain()
        return await reader.read()

    assert [
        int(answer[:3]) for answer in exchange(limiter, talk).split(b"HTTP/1.1 ")[1:] if answer[:3].isdigit()
    ] == statuses


def test_a_caller_who_hangs_up_leaves_the_queue_and_is_counted_but_not_refused(limiter):
    async def talk(reader, writer):
        writer.write(ASK * 2)
        await reader.readuntil(b"\r\n\r\n")
        writer.write_eof()
        await reader.read()

    exchange(limiter, talk)
    assert limiter.events().counts()["queued", "/queued"] == (2, 0, 0)
