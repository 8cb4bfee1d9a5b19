"""Plans and contracts: one counter, and each caller's own limit on it."""

import enum

import pytest

from tests.support.limiter import ANN, BOB, admitted, call, echo
from throttlewatch.events import CONTRACT, Demand, Heartbeat
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter import ConfigError, Identity, RateLimitMiddleware, Request

RATES = ["fixed_window", "sliding_window", "token_bucket"]
PLANS = {"limit": "5/hour", "plans": {"Pro": "10/hour", "enterprise": "unlimited"}, "key": "user"}


class Plan(enum.Enum):
    PAID = "pro"


@pytest.mark.parametrize("algorithm", RATES)
def test_an_upgrade_keeps_what_was_used_and_an_unknown_plan_has_the_policy_s_limit(limited, algorithm):
    limiter = limited({"p": {**PLANS, "algorithm": algorithm}})
    for plan, more in [(None, 5), ("free", 0), ("prro", 0), (" PRO", 5), (Plan.PAID, 0), ("enterprise", 12)]:
        assert admitted(lambda plan=plan: limiter.hit("p", "ann", plan=plan), 12) == more
        assert admitted(lambda plan=plan: limiter.check(Request(user="bob", plan=plan)), 12) == more
    assert limiter.peek("p", "cat", plan="pro").remaining == 10
    assert limiter.hit("p", "cat", 2**40, plan="enterprise").remaining is None


def test_an_override_wins_over_a_contract_and_that_over_a_plan_and_a_network(build, clock):
    limiter = build({"p": {**PLANS, "networks": {"office": "7/hour"}}}, networks={"office": BOB})
    limiter.engine.overrides.add(OverrideEntry("1", "limit", clock() + 60, client="eve", policy="p", limit="2"))
    for number, (fields, limit) in enumerate(
        [
            ({"ip": BOB, "plan": "free"}, 7),
            ({"ip": BOB, "plan": "pro"}, 10),
            ({"plan": "pro", "limits": {"p": "12/hour"}}, 12),
            ({"plan": "enterprise", "limits": {"p": 3}}, 3),
            ({"plan": "pro", "limits": {"p": None}}, 10),
            ({"limits": {"p": "Unlimited"}}, 20),
            ({"user": "eve", "plan": "enterprise", "limits": {"p": "12/hour"}}, 2),
        ]
    ):
        request = Request(**{"user": str(number), **fields})
        assert admitted(lambda request=request: limiter.check(request), 20) == limit, fields


def test_a_plan_is_in_headers_labels_and_demand(build, sink):
    identity = {"user_header": "X-User", "plan_header": "X-Plan"}
    with build({"p": PLANS}, sink, trusted_proxies=[ANN], identity=identity) as limiter:
        app = RateLimitMiddleware(echo, limiter, identify=lambda scope: {"user": scope["path"], "labels": {"a": 1}})
        replies = [call(app, "/ann", headers={"X-Plan": "PRO"}) for _ in range(11)]
        assert (replies[0].headers["ratelimit-policy"], replies[-1].status) == ('"p";q=10;w=3600', 429)
        assert call(app, "/bob", ip=BOB, headers={"X-Plan": "pro"}).headers["x-ratelimit-limit"] == "5"
        assert call(app, "/cat", headers={"X-Plan": "enterprise"}).headers == {}
        limiter.hit("p", "dan", plan="pro", limits={"p": "99/hour"})
    assert [(event.limit, event.labels) for event in sink.rejections] == [(10, {"plan": "pro", "a": "1"})]
    assert {event.plan: (event.limit, event.keys, event.peaks) for event in sink.of(Demand)} == {
        "": (5, ["/bob"], [1]),
        "pro": (10, ["/ann"], [11]),
        "enterprise": (0, ["/cat"], [1]),
        CONTRACT: (5, ["dan"], [1]),
    }


def reported(limiter, sink, clock, seconds=10):
    clock.advance(seconds)
    limiter.flush()
    return " ".join(sink.of(Heartbeat)[-1].misconfigurations)


@pytest.mark.parametrize("match", [{}, {"signed_in": True}])
def test_while_identify_fails_callers_have_the_policy_s_limit_and_heartbeats_say_so(build, sink, clock, match):
    def identify(scope):
        raise ConnectionError("postgres://shop:hunter2@db")

    limiter = build({"p": {**PLANS, "match": match}}, sink, trusted_proxies=[])
    app = RateLimitMiddleware(echo, limiter, identify=identify)
    assert call(app, ip=BOB).status == 200
    assert not reported(limiter, sink, clock)
    assert [call(app).status for _ in range(6)] == [200] * 5 + [429]
    fault = reported(limiter, sink, clock)
    assert "`identify` keeps failing with ConnectionError" in fault
    assert "hunter2" not in fault
    assert not reported(limiter, sink, clock, 120)


@pytest.mark.parametrize(
    ("terms", "named"),
    [({"limits": {"p": "lots"}}, "'lots'"), ({"limits": {"q": 9}}, "no such policy"), ({"cost": {"q": 9}}, "'q'")],
)
def test_a_mistake_in_a_contract_or_a_cost_is_reported_and_fails_no_request(build, sink, clock, terms, named):
    limiter = build({"p": PLANS}, sink, trusted_proxies=[])
    app = RateLimitMiddleware(echo, limiter, identify=lambda _: Identity("ann", plan="pro", **terms))
    assert call(app).headers["ratelimit"] == '"p";r=9;t=3600'
    assert named in reported(limiter, sink, clock)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"plans": {"pro": "1/hour", "PRO": "2/hour"}}, "a name of its own"),
        ({"plans": {"pro": 7}}, "needs a period"),
        ({"plans": {"pro": "endless"}}, "write a limit like"),
        ({"plans": {"pro": "9/month"}, "algorithm": "token_bucket"}, "needs `algorithm: fixed_window`"),
    ],
)
def test_bad_plans_are_refused(build, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        build({"p": {"limit": "1/hour", **keys}})
