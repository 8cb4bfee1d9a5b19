"""Each policy file in `examples/` does what is said of it."""

import asyncio
import json
import re
from collections import Counter

import pytest
from fastapi import FastAPI, Response

from tests.support.limiter import ANN, BOB, acall, admitted, call, echo, settled
from tests.support.manual import LIMITER_PAGES
from tests.support.services import ROOT
from throttlewatch.limiter import Limiter, RateLimitMiddleware, Request
from throttlewatch.limiter.policies.schema import load_config

PROXY = "10.0.0.1"


@pytest.fixture
def example(clock):
    def load(name, sink=None, **overrides):
        environ = {f"THROTTLEWATCH_LIMITS__{key}": value for key, value in overrides.items()}
        return Limiter(load_config(ROOT / f"examples/{name}.yaml", environ), clock=clock, sink=sink)

    return load


def statuses(app, times, *args, **kwargs):
    async def scenario():
        return Counter([(await acall(app, *args, **kwargs)).status for _ in range(times)])

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("fields", "policy", "at_once", "a_second_later"),
    [
        ({"user": "ann"}, "everything", 100, 50),
        ({"user": "ann", "path": "/items/7"}, "general", 10, 5),
        ({"user": "ann", "path": "/lists"}, "lists", 30, 0),
        ({"user": "ann", "path": "/admin"}, "admin", 30, 0),
        ({"user": "ann", "path": "/export"}, "heavy", 1, 0),
        ({"api_key": "k", "path": "/api/export"}, "heavy-api", 1, 0),
        ({"path": "/api/export"}, "heavy-api", 1, 0),
        ({"user": "ann", "path": "/api"}, "api", 30, 10),
        ({"path": "/items/7"}, "anonymous", 60, 0),
        ({"path": "/forms"}, "public-forms", 5, 2),
    ],
)
def test_web_app(example, clock, fields, policy, at_once, a_second_later):
    limiter, request = example("web-app", MODE="enforce"), Request(ip=ANN, **fields)
    assert admitted(lambda: limiter.check(request), 200) == at_once
    assert limiter.check(request).policy == policy
    clock.advance(1)
    assert admitted(lambda: limiter.check(request), 200) == a_second_later


def test_web_app_starts_log_only_and_tells_api_keys_apart(example, sink):
    with example("web-app", sink) as limiter:
        assert statuses(RateLimitMiddleware(echo, limiter), 7, "/forms") == {200: 7}
    assert [(event.policy, event.enforced) for event in sink.rejections] == [("public-forms", False)] * 2
    limiter = example("web-app", MODE="enforce")
    assert limiter.hit("heavy-api", "busy")
    app = RateLimitMiddleware(echo, limiter)
    assert [call(app, "/api/export", headers={"X-API-Key": key}).status for key in ("busy", "idle")] == [429, 200]


@pytest.mark.parametrize(("profile", "limit", "wait"), [("", 30, "60"), ("lab", 10, "120"), ("lockdown", 5, "300")])
def test_oauth_tokens(example, profile, limit, wait):
    app = RateLimitMiddleware(echo, example("oauth", PROFILE=profile))
    form = {"headers": {"content-type": "application/x-www-form-urlencoded"}, "chunks": [b"client_id=", b"acme"]}
    assert statuses(app, limit + 1, "/token", "POST", **form) == {200: limit, 429: 1}
    assert call(app, "/token?client_id=acme").headers["retry-after"] == wait
    assert [call(app, "/token?client_id=other").status, call(app, "/token?client_id=acme", ip=BOB).status] == [200, 200]


def test_oauth_bounds_invented_client_ids_and_leaves_internal_calls_alone(example):
    app = RateLimitMiddleware(echo, example("oauth"))
    assert Counter(call(app, f"/token?client_id={number}").status for number in range(125)) == {200: 120, 429: 5}
    assert statuses(app, 9, "/internal") == {200: 9}


@pytest.mark.parametrize(("profile", "path", "queue"), [("", "/authorize", 10), ("trusted-cluster", "/token", 5)])
def test_oauth_queues(example, clock, profile, path, queue):
    limiter = example("oauth", PROFILE=profile)
    request = Request(path=path, ip=ANN, client="acme")
    assert admitted(lambda: limiter.check(request), 60) == 60
    clock.advance(59.9)

    async def scenario():
        late = [asyncio.create_task(limiter.acheck(request)) for _ in range(queue + 2)]
        await settled()
        clock.advance(0.1)
        return [decision.allowed for decision in await asyncio.gather(*late)]

    assert asyncio.run(scenario()) == [True] * queue + [False] * 2


def login_app(limiter, path, policy, checked):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.post(path)
    async def login(name: str, password: str):
        if not (attempt := await limiter.ahit(policy, name)):
            return Response(*attempt.response())
        checked.append(password)
        await settled()
        if password == "right":
            attempt.refund()
        return Response(status_code=200 if password == "right" else 401)

    return app


def test_oauth_lockout_comes_after_the_limiter(example):
    app = login_app(example("oauth"), "/token", "lockout", [])
    assert statuses(app, 32, "/token?name=ann&password=a", "POST") == {401: 5, 423: 25, 429: 2}


def test_login_lets_five_of_fifty_guesses_reach_the_check_and_the_lock_expires(example, clock):
    app = login_app(example("login"), "/login", "account", checked := [])

    async def guesses():
        calls = [acall(app, f"/login?name=ann&password={n}", "POST", f"192.0.2.{n}") for n in range(50)]
        return Counter(reply.status for reply in await asyncio.gather(*calls))

    assert asyncio.run(guesses()) == {401: 5, 429: 45}
    assert (call(app, "/login?name=Ann&password=right", "POST").status, len(checked)) == (429, 5)
    clock.advance(15 * 60)
    assert call(app, "/login?name=Ann&password=right", "POST").status == 200


@pytest.mark.parametrize(("ip", "limit"), [(ANN, 20), ("198.51.100.9", 200)])
def test_login_attempts_by_address(example, ip, limit):
    app = login_app(example("login"), "/login", "account", [])
    assert statuses(app, limit + 1, "/login?name=ann&password=right", "POST", ip) == {200: limit, 429: 1}


def test_public_api(example):
    app = RateLimitMiddleware(echo, example("public-api"))
    assert statuses(app, 6, "/public/score/a.example") == {200: 5, 429: 1}
    assert statuses(app, 6, "/public/score/b.example") == {200: 5, 429: 1}
    assert call(app, "/public/notes", "POST", chunks=[b"x" * 1001]).status == 413
    assert statuses(app, 11, "/public/notes", "POST", chunks=[b"x" * 1000]) == {200: 10, 429: 1}
    assert statuses(app, 11, "/public") == {200: 10, 429: 1}
    assert call(app, "/public", ip=BOB).status == 200


def test_public_api_s_numbers_are_the_manual_s_and_each_has_an_override(example):
    (row,) = re.findall(r"^\| \[public-api\].*", LIMITER_PAGES, re.MULTILINE)
    policies = example("public-api").config.policies
    assert dict(re.findall(r"`([\w-]+)` (\d+/\w+)", row)) == {name: str(each.limit) for name, each in policies.items()}
    assert f"{policies['writes'].max_body} bytes" in row
    overrides = {f"POLICIES__{name}__LIMIT": "7/minute" for name in ("PUBLIC", "PER_DOMAIN", "WRITES")}
    policies = example("public-api", **overrides, POLICIES__WRITES__MAX_BODY="9").config.policies
    assert ([each.limit.amount for each in policies.values()], policies["writes"].max_body) == ([7] * 3, 9)


def caller(groups, user="ann", ip=PROXY):
    return {"ip": ip, "headers": {"X-PP-User": user, "X-PP-Groups": groups}}


@pytest.mark.parametrize(
    ("groups", "first_server", "second_server"),
    [
        ("partners", {200: 10, 429: 2}, {200: 10, 429: 2}),
        ("guests", {200: 3, 413: 9}, {413: 12}),
        ("partners, admins", {200: 12}, {200: 12}),
        ("partners;q=0.9, admins;q=0.5", {200: 10, 429: 2}, {200: 10, 429: 2}),
    ],
)
def test_gateway_groups_and_captures(example, groups, first_server, second_server):
    app = RateLimitMiddleware(echo, example("gateway"))
    assert statuses(app, 12, "/servers/1/action", "POST", **caller(groups)) == first_server
    assert statuses(app, 12, "/servers/2/action", "PUT", **caller(groups, "bob;q=0.1, ann")) == second_server
    assert statuses(app, 12, "/servers/1/action", "GET", **caller(groups)) == {200: 12}


def test_gateway_queries_and_the_global_limit(example):
    app = RateLimitMiddleware(echo, example("gateway"))
    assert statuses(app, 3, "/servers?name=a&status=b", **caller("")) == {200: 2, 429: 1}
    assert statuses(app, 3, "/servers?name=a", **caller("")) == {200: 3}
    assert statuses(app, 1000, "/", **caller("admins", "bob")) == {200: 995, 503: 5}


def test_gateway_tells_callers_their_limits_and_believes_only_its_proxy(example):
    app = RateLimitMiddleware(echo, example("gateway"), absolute=lambda request: {"servers": len(request.user or "")})
    statuses(app, 4, "/servers/1/action", "POST", **caller("partners"))

    def remaining(**who):
        limits = json.loads(call(app, "/limits", **who).body)["limits"]
        return {row["policy"]: row["remaining"] for each in limits["rate"] for row in each["limit"]}, limits["absolute"]

    assert remaining(**caller("partners")) == ({"whole-service": 996, "partner-actions": 6}, {"servers": 3})
    assert remaining(**caller("partners", ip=BOB)) == ({"whole-service": 996}, {"servers": 0})
