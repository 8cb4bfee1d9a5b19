import random
from datetime import timedelta

import pytest

from tests.support.events import NOON, reported
from tests.support.limiter import Collector
from throttlewatch.analytics.queries.changes import Change
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.caller_limits import Caller, PolicyHistory, only_gives_room, policies_at
from throttlewatch.events import Demand
from throttlewatch.limiter import Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.overrides.requests import OverrideRequest, to_override

MINUTE = timedelta(minutes=1)
FILE = {
    "networks": {"office": "198.51.100.0/24"},
    "groups": {"paying": ["pro", "team"], "trial": ["trial"]},
    "exclude": {"users": ["monitor"], "networks": ["192.0.2.1"]},
    "policies": {
        "api": {"limit": "20/minute", "networks": {"office": "200/minute"}, "key": "api_key"},
        "paid": {"limit": "900/hour", "match": {"groups": "paying"}, "algorithm": "token_bucket", "burst": 30},
        "free": {"limit": "9/hour", "match": {"groups": ["default", "trial"]}},
        "own": {"limit": "1000/month", "key": "user"},
        "anonymous": {"limit": "5/minute", "match": {"signed_in": False}, "key": "ip"},
        "unused": {"limit": "5/minute", "mode": "off"},
    },
}


def override(minutes=0, policy="api", **fields):
    asked = OverrideRequest("limit", "why not", policy=policy, duration="1h", **fields)
    return to_override(asked, "ann", NOON + minutes * MINUTE)


def test_the_server_finds_the_limit_that_the_limiter_enforces(store):
    EventWriter(store).write_events([reported(**FILE)], "live")
    [version], pick = policies_at(store, now := NOON + 30 * MINUTE), random.Random(1)
    subjects = [{"client": name} for name in ("acme", "Bob", fingerprint("secret"))]
    subjects += [{"ip": text} for text in ("198.51.100.7", "198.51.100.0/24", "198.51.0.0/16")]
    for _ in range(150):
        overrides = [
            override(age, pick.choice(["api", "paid"]), limit=f"{100 + age}{pick.choice(['', '/day'])}", **subject)
            for age, subject in zip((-40, 1, 2, 3), pick.choices(subjects, k=4), strict=True)
        ]
        limiter = SimulatedLimiter(FILE, clock=now.timestamp, sink=Collector(), source="test")
        for each in overrides:
            limiter.engine.overrides.add(each.entry())
        choices = {"client": ["", "acme"], "user": ["", "bob", "monitor"], "ip": ["198.51.100.7", "192.0.2.1", "::1"]}
        known, key = {name: pick.choice(values) for name, values in choices.items()}, pick.choice(["", "secret"])
        request = Request(**known, api_key=key, groups=pick.choice([[], ["team"], ["trial", "pro"], ["other"]]))
        policies = limiter.engine.policies
        admission = limiter.engine.begin(policies, policies.route("GET", "/"), request)
        claims = admission.claims if admission else []
        enforced = {claim.policy.name: (claim.rate.limit, claim.rate.period, claim.rate.burst) for claim in claims}
        caller = Caller(**known, fingerprint=key and fingerprint(key), counted_by=enforced)
        limits = version.limits(caller, pick.sample(overrides, 4), now)
        assert {one.policy: (*one.rate, one.burst) for one in limits if one.applies is not False} == enforced


@pytest.mark.parametrize(
    ("caller", "rate", "why"),
    [
        (Caller(ip="198.51.100.7"), "200/minute", "the network office"),
        (Caller(client="acme", ip="198.51.100.7"), "50/minute", "an override for acme on top of the network office"),
        (Caller(client="other"), "20/minute", "the policy's own limit"),
    ],
)
def test_a_limit_comes_with_its_reason(store, caller, rate, why):
    EventWriter(store).write_events([reported(**FILE)], "live")
    api, paid, *_ = policies_at(store, NOON)[0].limits(caller, [override(client="acme", limit=50)], NOON)
    assert (str(api.rate), api.why, api.applies, paid.applies) == (rate, why, True, None)


def test_each_time_has_its_own_version_and_an_older_limiter_is_known_by_its_demand(store):
    terms = 60, "api", "sliding_window", 7, 60.0, 7, "client+id", True, 1, ["a|1"], [1], [1]
    events = [Demand(1, "old", 1, NOON - 5 * MINUTE, "shop", *terms)]
    events += [reported(NOON + n * MINUTE, policies={"api": {"limit": f"{n + 1}/hour"}}) for n in (0, 9)]
    events += [reported(service="other", policies={})]
    events[-1].config = '{"policies": {}, "of_a_later_release": 1}'
    EventWriter(store).write_events(events, "live")
    history = PolicyHistory(store, NOON - 9 * MINUTE, NOON + 99 * MINUTE)
    versions = [history.at("shop", NOON + n * MINUTE) for n in (-1, 0, 8, 9, 99)]
    assert [str(each.config.policies["api"].limit) for each in versions] == [
        "7/minute",
        *["1/hour"] * 2,
        *["10/hour"] * 2,
    ]
    assert [each.is_reported for each in (*versions[:2], history.at("other", NOON))] == [False, True, False]
    assert [each.service for each in policies_at(store, NOON + timedelta(days=8))] == []


@pytest.mark.parametrize(
    ("policy", "setting", "before", "after", "expected"),
    [
        ("api", "plans", "", '{"pro":"600/minute","big":"unlimited"}', True),
        ("api", "plans", '{"trial":"6/minute"}', "", True),
        ("api", "plans", '{"pro":"600/minute"}', "", False),
        ("api", "plans", '{"pro":"unlimited"}', '{"pro":"600/minute"}', False),
        ("api", "networks", "", '{"office":"600/hour"}', False),
        ("api", "networks", "", '{"office":"2/second"}', False),
        ("api", "networks", "", '{"office":"plenty"}', False),
        ("api", "networks", "", "office", False),
        ("api", "key", "ip", "user", False),
        ("", "networks", '{"a":["192.0.2.1/32"]}', '{"a":["192.0.2.1/32"],"b":["192.0.2.2/32"]}', True),
        ("", "networks", '{"a":["192.0.2.1/32"]}', '{"a":["192.0.2.2/32"]}', False),
    ],
)
def test_a_change_that_lowers_nobody_s_limit(policy, setting, before, after, expected):
    assert only_gives_room(Change(NOON, "shop", "limit", policy, setting, before, after, ""), (60, 60)) is expected
