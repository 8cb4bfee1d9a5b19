"""Every way into the limiter gives the same answer."""

import contextvars
import gc
import random

import pytest
from fastapi import Depends, FastAPI
from msgspec.structs import replace

from tests.support.limiter import ANN, BOB, Clock, Collector, admitted, call, echo
from throttlewatch.events import Demand, Heartbeat, Rejection, Usage
from throttlewatch.limiter import Limiter, RateLimitMiddleware, Request, runtime
from throttlewatch.limiter.fastapi import RateLimit
from throttlewatch.limiter.reporting.recorder import Recorder

HOURLY = {"limit": "1/hour"}
OFFICE = "198.51.100.9"
ADDRESSES = [ANN, BOB, OFFICE, "2001:db8::1", "2001:DB8::2"]
NAMES = ["Ann", "ann ", "bob", ANN, "é\ud800", "x" * 300]


@pytest.mark.parametrize(
    ("key", "spellings", "fields"),
    [
        ("auto", ["Ann", "ann", " ANN"], {"user": "aNN"}),
        ("auto", ["2001:db8::1", "2001:DB8::2", "[2001:db8::3]:443"], {"ip": "2001:db8::4"}),
        ("auto", ["a:b", "A:B"], {"user": "a:b"}),
        ("ip", [ANN, f"::ffff:{ANN}", f"{ANN}:80"], {"ip": ANN}),
        ("user", ["Ann", "\uff21nn"], {"user": "ann"}),
        ("client", ["urn:acme"], {"client": "urn:acme"}),
        ("client", ["2001:db8::1", "2001:db8::2"], {"ip": "2001:db8::4"}),
        ("api_key", ["hunter2", " hunter2"], {"api_key": "hunter2"}),
        ("target", ["Ann", "ann"], {"target": "ANN"}),
        ("global", ["a", "b"], {}),
        ("id", ["Tea", "tea"], {"path": "/TEA"}),
        (["user", "ip"], ["Ann|2001:db8::1", "ann|2001:db8::2"], {"user": "ann", "ip": "2001:db8::4"}),
    ],
)
def test_a_hit_spends_the_budget_that_a_request_would(limited, key, spellings, fields):
    match = {"path": "/{id}"} if key == "id" else {}
    limiter = limited({"p": {**HOURLY, "key": key, "match": match}})
    assert [limiter.hit("p", spelling).allowed for spelling in spellings] == [True] + [False] * (len(spellings) - 1)
    assert not limiter.check(Request(**fields))


def test_a_refused_hit_has_headers_whatever_its_cost(limited):
    limiter = limited({"p": {"limit": "2/minute"}})
    limiter.hit("p", "k", cost=2)
    headers = limiter.hit("p", "k").response().headers
    assert headers == limiter.hit("p", "k", cost=2).response().headers
    assert headers["ratelimit"] == '"p";r=0;t=60'


@pytest.mark.parametrize("key", ["ip", "auto"])
def test_a_hit_on_an_address_gets_its_network_s_limit(limited, key):
    limiter = limited({"p": {**HOURLY, "key": key, "networks": {"office": "3/hour"}}}, networks={"office": OFFICE})
    assert [admitted(lambda ip=ip: limiter.hit("p", ip), 5) for ip in (ANN, OFFICE)] == [1, 3]
    assert not limiter.check(Request(ip=OFFICE))


def test_a_user_is_one_offender_however_the_name_is_typed(build, sink):
    with build({"p": HOURLY}, sink=sink) as limiter:
        for name in ("ann@example.org", "Ann@Example.org", " ANN@example.org"):
            limiter.check(Request(user=name))
            limiter.hit("p", name)
    assert {(event.client, event.user, event.client_kind) for event in sink.rejections} == {
        ("ann@example.org", "ann@example.org", "user")
    }


def some_policy(chance):
    policy = {
        "algorithm": chance.choice(["fixed_window", "sliding_window", "token_bucket"]),
        "limit": f"{chance.randint(2, 6)}/{chance.choice([1, 5, 60])}s",
        "key": chance.choice(["auto", "auto", "ip", "ip", "user", "client", "api_key", "target", "global"]),
        "mode": chance.choice(["enforce", "enforce", "enforce", "log_only", "off"]),
        "match": chance.choice([{}, {}, {"path": "/a"}, {"methods": "POST"}, {"signed_in": chance.random() < 0.5}]),
    }
    policy |= chance.choice([{}, {}, {"plans": {"pro": "8/day", "top": "unlimited"}}, {"limit": "7/day"}])
    return policy | chance.choice([{}, {}, {"costs": {"/a": 2}}, {"networks": {"office": "9/minute"}}, {"status": 503}])


def play(seed):
    """Seeded traffic through `hit`, `check` and the middleware. Gives all that callers and the sink were told."""
    chance, clock, sink, answers = random.Random(seed), Clock(), Collector(), []
    policies = {f"p{number}": some_policy(chance) for number in range(chance.randint(1, 3))}
    settings = {"policies": policies, "networks": {"office": OFFICE}, "exclude": {"users": chance.choice([[], "bob"])}}
    with Limiter(settings, clock=clock, sink=sink) as limiter:
        app = RateLimitMiddleware(echo, limiter, identify=lambda _scope: caller)
        for _ in range(120):
            clock.advance(chance.choice([0, 0, 0, 0.0004, 0.3, 4]))
            caller = {
                field: chance.choice(NAMES)
                for field in ("user", "client", "api_key", "target")
                if chance.random() < 0.2
            }
            caller["plan"] = chance.choice([None, None, "free", "Pro", "top"])
            method, path, ip = (
                chance.choice(["GET", "POST"]),
                chance.choice(["/", "/a", "/a/7"]),
                chance.choice(ADDRESSES),
            )
            if (way := chance.random()) < 0.15:
                answers.append(vars(call(app, path, method, ip)))
                continue
            if way < 0.6:
                decision = limiter.check(Request(method, path, ip, **caller))
            else:
                name, key = chance.choice(list(policies)), chance.choice(NAMES + ADDRESSES)
                decision = limiter.hit(name, key, plan=caller["plan"])
            if chance.random() < 0.1:
                decision.settle(dict.fromkeys(policies, chance.randint(0, 3)))
            answers.append((repr(decision), decision.remaining, decision.allowed or decision.response()))
    events = [replace(event, source="", seq=0) for event in sink.events if type(event) is not Heartbeat]
    demand = {
        (event.ts, event.policy, event.plan): (
            event.requests,
            set(zip(event.keys, event.peaks, event.asked, strict=True)),
        )
        for event in events
        if type(event) is Demand
    }
    usage = {
        (event.policy, event.plan, event.limit, *row)
        for event in events
        if type(event) is Usage
        for row in zip(event.keys, event.used, event.refused, strict=True)
    }
    return answers, [event for event in events if type(event) not in (Demand, Usage)], demand, usage


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("seeds", [15, pytest.param(40, marks=pytest.mark.long)])
def test_the_shortcut_gives_the_answers_and_events_of_the_general_path(request, monkeypatch, seeds, is_shared):
    if is_shared:
        request.getfixturevalue("as_worker")
        request.addfinalizer(lambda: [gc.collect(), gc.collect()])  # The second closes the limiters' files.
    monkeypatch.setattr(runtime, "TICK_SECONDS", 3600)
    taken, count = [], Recorder.count
    monkeypatch.setattr(Recorder, "count", lambda *given: (taken.append(len(given) > 4), count(*given)))
    played = [play(seed) for seed in range(seeds)]
    assert set(taken) == {True, False}, "it has both refused and admitted"
    assert any(type(event) is Rejection for event in played[0][1])

    taken.clear()
    monkeypatch.setattr("throttlewatch.limiter.policies.matching.Shortcut", lambda *_: None)
    monkeypatch.setattr("throttlewatch.limiter.policies.hits.Shortcut", lambda *_: None)
    for seed, expected in enumerate(played):
        assert play(seed) == expected, seed
    assert not taken


def test_the_dependency_takes_no_user_from_a_request_that_has_ended(build):
    limiter, app, contexts = build({"p": {"limit": "1/hour"}}), FastAPI(), []
    limit = RateLimit(limiter, "p", identify=lambda scope: {"user": scope["query_string"].decode() or None})

    @app.get("/", dependencies=[Depends(limit)])
    async def route():
        contexts.append(contextvars.copy_context())

    assert call(app, "/?ann").status == 200
    assert contexts[0].run(call, app, "/").status == 200
